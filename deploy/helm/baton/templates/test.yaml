{{- $part := dict "root" . "component" "test" "values" .Values.router }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.pod" $part | nindent 2 }}
  restartPolicy: Never
  containers:
    {{- range include "baton.models" . | fromYamlArray }}
    # One prompt that is long enough to be split.
    - name: {{ quote .name }}
      {{- include "baton.image" $part | nindent 6 }}
      command: [baton]
      args: [bench, --model, {{ quote .servedName }}, --requests, "1", --input-tokens, "100", --output-tokens, "8"]
      env:
        - name: BATON_URL
          value: http://{{ include "baton.name" $ }}-router.{{ $.Release.Namespace }}.svc:{{ int $.Values.service.port }}
        {{- if $.Values.requireApiKey }}
        {{- include "baton.fromSecret" (list "BATON_API_KEY" (include "baton.secret" $) "api-key") | nindent 8 }}
        {{- end }}
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: "1", memory: 512Mi}}
      securityContext: {{- include "baton.confined" $ | nindent 8 }}
    {{- end }}
