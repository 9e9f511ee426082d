{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "baton.metadata" (dict "root" . "component" "metrics" "labels" $monitoring.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" (dict "root" .) | nindent 6 }}
  podMetricsEndpoints:
    # Routers show the series that name API keys only to the admin key.
    - port: http
      path: /metrics
      interval: {{ $monitoring.podMonitor.interval }}
      authorization:
        type: Bearer
        credentials: {name: {{ include "baton.secret" . | quote }}, key: admin-key}
    - {port: health, path: /metrics, interval: {{ $monitoring.podMonitor.interval }}}
{{- end }}
{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.metadata" (dict "root" . "component" "alerts" "labels" $monitoring.rules.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (dict "root" . "component" "dashboard" "labels" $monitoring.dashboard.labels) | nindent 2 }}
data:
  baton.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
