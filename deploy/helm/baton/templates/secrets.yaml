{{- if not .Values.existingSecret }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "baton.secret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (dict "root" . "component" "keys") | nindent 2 }}
data:
  {{- range list "cluster-secret" "admin-key" "api-key" "valkey-password" }}
  {{ . }}: {{ get $old . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- with .Values.huggingFace.token }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (dict "root" $ "component" "hugging-face") | nindent 2 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
{{- if not (or .Values.etcd.endpoints .Values.etcd.tlsSecret) }}
{{- $name := include "baton.etcdTlsSecret" . }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "baton.metadata" (dict "root" . "component" "etcd") | nindent 2 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- /* The authority's key is thrown away, so it can never vouch for anyone else. etcd also connects to itself. */}}
  {{- $authority := genCA (printf "%s-authority" $name) 3650 }}
  {{- $own := genSignedCert $name (list "127.0.0.1") (list (printf "%s.%s.svc" $name .Release.Namespace)) 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $own.Cert }}
  tls.key: {{ b64enc $own.Key }}
  {{- end }}
{{- end }}
