{{- $router := .Values.router }}
{{- $valkey := .Values.valkey }}
{{- $secret := include "baton.secret" . }}
{{- $store := ternary ($valkey.url | default (printf "valkey://%s-valkey.%s.svc:6379" (include "baton.name" .) .Release.Namespace)) "none" $valkey.enabled }}
{{- $env := dict "PORT" $router.port "ROUTER_PROCESSES" $router.processes "DRAIN_TIMEOUT" $router.drainSeconds "STORE" $store "HOST" "*" }}
{{- /* Google's load balancers reuse a connection that has been idle for up to 600 s. */}}
{{- if include "baton.hasGkeGateway" . }}{{ $_ := set $env "TIMEOUT_KEEP_ALIVE" 620 }}{{ end }}
{{- $media := .Values.mediaStore | default dict }}
{{- $claim := include "baton.mediaClaim" . }}
{{- /* A router that is alone, and was given no place for the files that pools make, gets a disk of its own. */}}
{{- $needsDisk := false }}
{{- range .Values.mediaModels }}{{ $needsDisk = or $needsDisk (has .role (list "image" "video")) }}{{ end }}
{{- $needsDisk = and $needsDisk (not (or $claim $media.url (include "baton.namesMediaStore" .))) }}
{{- if $needsDisk }}
  {{- $claim = printf "%s-files" (include "baton.name" .) }}
  {{- /* Only one node can mount that disk, so in an upgrade the new router starts beside the old one. */}}
  {{- $labels := include "baton.selector" (dict "root" . "component" "router") | fromYaml }}
  {{- $beside := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $labels) }}
  {{- $terms := append ((($router.affinity).podAffinity).requiredDuringSchedulingIgnoredDuringExecution | default list) $beside }}
  {{- $router = mergeOverwrite (deepCopy $router) (dict "affinity" (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms))) }}
{{- end }}
{{- range $name, $value := dict "ALLOWED_MEDIA_DOMAINS" (join "," $router.allowedMediaDomains) "MEDIA_STORE" (ternary $media.url "/media" (empty $claim)) "MEDIA_TTL" $media.ttlSeconds }}
  {{- if $value }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- $sources := list (include "baton.fromSecret" (list "BATON_ADMIN_KEY" $secret "admin-key")) }}
{{- if .Values.requireApiKey }}
  {{- $sources = append $sources (include "baton.fromSecret" (list "BATON_API_KEY" $secret "api-key")) }}
{{- end }}
{{- if $valkey.existingSecret }}
  {{- $sources = append $sources (include "baton.fromSecret" (list "BATON_STORE_PASSWORD" $valkey.existingSecret "password")) }}
{{- else if and $valkey.enabled (not $valkey.url) }}
  {{- $sources = append $sources (include "baton.fromSecret" (list "BATON_STORE_PASSWORD" $secret "valkey-password")) }}
{{- end }}
{{- $part := dict "root" . "component" "router" "values" $router "env" $env "sources" $sources }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- include "baton.replicas" $part | indent 2 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.pod" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.preStopSeconds $router.drainSeconds 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "baton.selector" $part | nindent 14 }}
      containers:
        - name: router
          {{- include "baton.image" $part | nindent 10 }}
          command: [baton]
          args: {{- include "baton.args" (prepend $router.extraArgs "router") | indent 12 }}
          env: {{- include "baton.env" $part | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ int $router.port }}}
          # None of these depends on the workers. Without any, a router still queues requests and says what is wrong.
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ int $router.preStopSeconds | quote }}]}
          resources: {{- toYaml $router.resources | nindent 12 }}
          securityContext: {{- include "baton.confined" . | nindent 12 }}
          volumeMounts: {{- include "baton.mounts" $part | nindent 12 }}
            {{- if $claim }}
            - {name: media-store, mountPath: /media}
            {{- end }}
      volumes: {{- include "baton.volumes" $part | nindent 8 }}
        {{- if $claim }}
        - name: media-store
          persistentVolumeClaim: {claimName: {{ quote $claim }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
{{- include "baton.disruptionBudget" $part }}
{{- if $media.create }}{{ include "baton.claim" (dict "root" . "component" "media" "values" $media) }}{{ end }}
{{- if $needsDisk }}
{{- $disk := dict "size" ($media.size | default "20Gi") "storageClass" $media.storageClass "accessMode" "ReadWriteOnce" }}
{{- include "baton.claim" (dict "root" . "component" "files" "values" $disk) }}
{{- end }}
