{{- $parts := list (dict "root" . "component" "router" "values" .Values.router) }}
{{- range include "baton.pools" . | fromYamlArray }}{{ $parts = append $parts (set . "root" $) }}{{ end }}
{{- range $part := $parts }}
{{- $scaling := $part.values.autoscaling }}
{{- $name := include "baton.partName" $part }}
{{- $isPlanned := has $part.component (list "prefill" "decode") }}
{{- $target := int ($scaling.targetUtilization | default $scaling.targetCPUUtilization) }}
{{- /* The planner has cool-downs of its own. */}}
{{- $behavior := ternary dict (dict "scaleDown" (dict "stabilizationWindowSeconds" 0)) (not $isPlanned) }}
{{- if eq $scaling.mode "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{- /* KEDA's HPA has the Deployment's name. One of the same name would be deleted along with a ScaledObject. */}}
{{- $metadata := set (include "baton.metadata" $part | fromYaml) "name" (print $name "-hpa") }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
  annotations:
    # In an upgrade to the mode keda, Helm deletes this HPA only after KEDA has admitted the ScaledObject.
    validations.keda.sh/hpa-ownership: "false"
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- if $isPlanned }}
    - type: External
      external:
        metric:
          name: baton_planner_wanted_replicas
          selector:
            matchLabels: {deployment: {{ $name }}}
        target: {type: AverageValue, averageValue: "1"}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $target }}}
    {{- end }}
{{- else if eq $scaling.mode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  annotations:
    # An HPA that already has the name below is taken over, where KEDA would otherwise refuse this object.
    scaledobject.keda.sh/transfer-hpa-ownership: "true"
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}  # KEDA's default adds a prefix, and may then be too long for a label
      behavior: {{ toJson $behavior }}
  triggers:
    {{- if $part.model }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusAddress }}
        {{- if $isPlanned }}
        query: max(baton_planner_wanted_replicas{namespace="{{ $.Release.Namespace }}",deployment="{{ $name }}"})
        threshold: "1"
        {{- else }}
        {{- /* How many workers are busy. A task's seconds count only once it ends, which for a video is too late. */}}
        {{- $labels := printf "{namespace=%q,model=%q,role=%q}" $.Release.Namespace $part.model.servedName $part.component }}
        {{- $busy := printf (ternary "baton_worker_running%s" "rate(baton_worker_busy_seconds_total%s[5m])" (eq $part.component "video")) $labels }}
        query: {{ printf "sum(max by (worker) (%s))" $busy | quote }}
        threshold: {{ divf $target 100 | quote }}
        {{- end }}
        ignoreNullValues: "false"  # no figure is no reason to shrink
      {{- with $.Values.keda.authenticationRef }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- else }}
    - type: cpu
      metricType: Utilization
      metadata: {value: {{ quote $target }}}
    {{- end }}
{{- end }}
{{- end }}
