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
    {{- range concat (include "baton.models" . | fromYamlArray) (.Values.mediaModels | default list) }}
    # {{ if or .role .pooling }}The routers must list it.{{ else }}One prompt that is long enough to be split.{{ end }}
    - name: {{ quote .name }}
      {{- include "baton.image" $part | nindent 6 }}
      {{- if or .role .pooling }}
      command: [python]
      args:
        - -c
        - |
          import httpx, os, sys
          key = os.environ.get("BATON_API_KEY", "none").split(",")[0].strip()
          reply = httpx.get(os.environ["BATON_URL"] + "/v1/models", headers={"authorization": "Bearer " + key})
          cards = reply.raise_for_status().json()["data"]
          served = [["pooling" if card.get("task") else card.get("role"), card["id"]] for card in cards]
          sys.exit(0 if sys.argv[1:] in served else "no {} worker serves {}".format(*sys.argv[1:]))
        - {{ .role | default "pooling" }}
        - {{ .servedName | default .model | quote }}
      {{- else }}
      command: [baton]
      args: [bench, --model, {{ quote .servedName }}, --requests, "1", --input-tokens, "100", --output-tokens, "8"]
      {{- end }}
      env:
        - name: BATON_URL
          value: http://{{ include "baton.name" $ }}-router.{{ $.Release.Namespace }}.svc:{{ int $.Values.service.port }}
        {{- if $.Values.requireApiKey }}
        {{- include "baton.fromSecret" (list "BATON_API_KEY" (include "baton.secret" $) "api-key") | nindent 8 }}
        {{- end }}
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: "1", memory: 512Mi}}
      securityContext: {{- include "baton.confined" $ | nindent 8 }}
    {{- end }}
