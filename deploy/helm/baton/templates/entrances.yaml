{{/* Every inference route is also under /v1, and no other route is. */}}
{{- $part := dict "root" . "component" "router" }}
{{- $service := include "baton.partName" $part }}
{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- $streaming := dict }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" "201m" }}
  {{- $_ := set $streaming (printf "nginx.ingress.kubernetes.io/%s" $key) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  annotations: {{- mergeOverwrite $streaming $ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $service }}, port: {name: http}}
{{- end }}
{{- if .Values.httpRoute.enabled }}
{{- $isGke := include "baton.hasGkeGateway" . }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  hostnames: {{ toJson .Values.httpRoute.hostnames }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      {{- if not $isGke }}
      timeouts: {request: 0s}  # a stream may last as long as it takes
      {{- end }}
      backendRefs:
        - {name: {{ $service }}, port: {{ int .Values.service.port }}}
{{- if $isGke }}
{{- /* GKE rejects a route with timeouts, and by default ends each response after 30 s. Google advises a day at most. */}}
{{- $backend := dict "timeoutSec" 86400 "connectionDraining" (dict "drainingTimeoutSec" (min .Values.router.drainSeconds 3600)) }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $service }}}
  default: {{ mergeOverwrite $backend (.Values.httpRoute.gkeBackendPolicy | default dict) | toJson }}
---
# GKE's load balancer ignores the pods' own probes, and by default asks for /.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $service }}}
  default:
    config:
      type: HTTP
      httpHealthCheck: {portSpecification: USE_SERVING_PORT, requestPath: /ready}
{{- end }}
{{- end }}
