{{- range $model := include "baton.models" . | fromYamlArray }}
{{- if $model.isPlanned }}
{{- $planner := $model.planner }}
{{- $env := dict "SERVED_MODEL_NAME" $model.servedName "TTFT_TARGET" $planner.ttftTarget "ITL_TARGET" $planner.itlTarget "MAX_WORKERS" $planner.maxWorkers }}
{{- $env = mergeOverwrite $env (dict "WORKER_START_SECONDS" $planner.workerStartSeconds "DISABLE_FLIPS" (not $planner.flips) "DRY_RUN" $planner.dryRun "HEALTH_PORT" $planner.port) }}
{{- $scales := dict }}
{{- if $model.pooling }}{{ $env = omit $env "MAX_WORKERS" }}{{ end }}
{{- range $role := $model.roles }}
  {{- $pool := get $model $role }}
  {{- $isFixed := eq $pool.autoscaling.mode "none" }}
  {{- $deployment := include "baton.partName" (dict "root" $ "component" $role "model" $model) }}
  {{- $_ := set $env (printf "MIN_%s" (upper $role)) (ternary $pool.replicas $pool.autoscaling.minReplicas $isFixed) }}
  {{- $_ := set $env (printf "MAX_%s" (upper $role)) (ternary $pool.replicas $pool.autoscaling.maxReplicas $isFixed) }}
  {{- $_ := set $env (printf "%s_DEPLOYMENT" (upper $role)) $deployment }}
  {{- if eq $pool.autoscaling.mode "planner" }}
    {{- $_ := set $scales $role $deployment }}
  {{- else }}
    {{- /* A Deployment that lends a worker may have to pass its bounds, which a fixed one or an HPA's cannot. */}}
    {{- $_ := set $env "DISABLE_FLIPS" true }}
  {{- end }}
{{- end }}
{{- $_ := set $env "KUBERNETES" (keys $scales | sortAlpha | join ",") }}
{{- $part := dict "root" $ "component" "planner" "model" $model "values" $planner "env" $env "usesKubernetes" (not (empty $scales)) "sources" (list (include "baton.podIp" "BATON_BIND_HOST")) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two would work against each other
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.pod" $part | nindent 6 }}
      {{- if $scales }}
      serviceAccountName: {{ include "baton.partName" $part }}
      {{- end }}
      containers:
        - name: planner
          {{- include "baton.image" $part | nindent 10 }}
          command: [baton]
          args: {{- include "baton.args" (prepend $planner.extraArgs "planner") | indent 12 }}
          env: {{- include "baton.env" $part | nindent 12 }}
          ports:
            - {name: health, containerPort: {{ int $planner.port }}}
          startupProbe: {httpGet: {path: /live, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /live, port: health}, periodSeconds: 10, timeoutSeconds: 5}
          resources: {{- toYaml $planner.resources | nindent 12 }}
          securityContext: {{- include "baton.confined" $ | nindent 12 }}
          volumeMounts: {{- include "baton.mounts" $part | nindent 12 }}
      volumes: {{- include "baton.volumes" $part | nindent 8 }}
{{- if $scales }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "baton.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "baton.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: {{ values $scales | sortAlpha | toJson }}
    verbs: [get{{ if not $planner.dryRun }}, patch{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "baton.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "baton.partName" $part }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "baton.partName" $part }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
