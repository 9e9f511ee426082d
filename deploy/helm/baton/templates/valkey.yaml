{{- $valkey := .Values.valkey }}
{{- if and $valkey.enabled (not $valkey.url) }}
{{- $part := dict "root" . "component" "valkey" "values" $valkey }}
{{- /* Rewriting its log can double Valkey's memory, so it takes half of the container's limit. */}}
{{- $limit := ($valkey.resources.limits).memory }}
{{- $maxMemory := include "baton.bytes" ($valkey.maxMemory | default $limit | default "2Gi") | int64 }}
{{- if and $limit (not $valkey.maxMemory) }}{{ $maxMemory = div $maxMemory 2 }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "baton.partName" $part }}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $part | nindent 8 }}
    spec:
      {{- include "baton.pod" $part | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          command: [valkey-server]
          args: [
            --dir, /data, --appendonly, "yes", --appendfsync, always, --requirepass, $(PASSWORD),
            --maxmemory, {{ quote $maxMemory }}, --maxmemory-policy, noeviction]
          env: {{- include "baton.fromSecret" (list "PASSWORD" (include "baton.secret" .) "valkey-password") | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 5}
          resources: {{- toYaml $valkey.resources | nindent 12 }}
          securityContext: {{- include "baton.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  {{- if not $valkey.persistence.enabled }}
      volumes:
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $valkey.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson $valkey.persistence.size }}}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- end }}
