{{- $parts := list (dict "root" . "component" "router" "values" .Values.router) }}
{{- range $model := include "baton.models" . | fromYamlArray }}
  {{- range $role := list "prefill" "decode" }}
    {{- $parts = append $parts (dict "root" $ "component" $role "model" $model "values" (get $model $role)) }}
  {{- end }}
{{- end }}
{{- range $part := $parts }}
{{- $scaling := $part.values.autoscaling }}
{{- $name := include "baton.partName" $part }}
{{- /* The planner has cool-downs of its own. */}}
{{- $behavior := ternary dict (dict "scaleDown" (dict "stabilizationWindowSeconds" 0)) (empty $part.model) }}
{{- if eq $scaling.mode "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- if $part.model }}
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
        target: {type: Utilization, averageUtilization: {{ int $scaling.targetCPUUtilization }}}
    {{- end }}
{{- else if eq $scaling.mode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}
  triggers:
    {{- if $part.model }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusAddress }}
        query: max(baton_planner_wanted_replicas{namespace="{{ $.Release.Namespace }}",deployment="{{ $name }}"})
        threshold: "1"
        ignoreNullValues: "false"  # no figure is no reason to shrink
      {{- with $.Values.keda.authenticationRef }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- else }}
    - type: cpu
      metricType: Utilization
      metadata: {value: {{ int $scaling.targetCPUUtilization | quote }}}
    {{- end }}
{{- end }}
{{- end }}
