{{/* Every inference route is also under /v1, and no other route is. */}}
{{- $part := dict "root" . "component" "router" }}
{{- $service := include "baton.partName" $part }}
{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- $streaming := dict }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" "32m" }}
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
      timeouts: {request: 0s}  # a stream may last as long as it takes
      backendRefs:
        - {name: {{ $service }}, port: {{ int .Values.service.port }}}
{{- end }}
