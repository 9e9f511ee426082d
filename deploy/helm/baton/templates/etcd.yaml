{{- if not .Values.etcd.endpoints }}
{{- $part := dict "root" . "component" "etcd" "values" .Values.etcd }}
{{- /* After --reuse-values, etcd.persistence may be missing. */}}
{{- $disk := .Values.etcd.persistence | default (dict "enabled" true "size" "4Gi") }}
# One member: serving goes on while it is away. Its disk keeps the recorded weights and adapters through a full restart.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $part | nindent 8 }}
    spec:
      {{- include "baton.pod" $part | nindent 6 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command: [etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://{{ include "baton.partName" $part }}.{{ .Release.Namespace }}.svc:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --client-cert-auth
            - --trusted-ca-file=/tls/ca.crt
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --auto-compaction-retention=1h
          ports:
            - {name: client, containerPort: 2379}
            - {name: probes, containerPort: 2381}
          readinessProbe: {httpGet: {path: /health, port: probes}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: probes}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{- toYaml .Values.etcd.resources | nindent 12 }}
          securityContext: {{- include "baton.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        {{- if $disk.enabled }}
        - name: data
          persistentVolumeClaim: {claimName: {{ include "baton.partName" $part | quote }}}
        {{- else }}
        - {name: data, emptyDir: {}}
        {{- end }}
        - name: tls
          secret: {secretName: {{ include "baton.etcdTlsSecret" . | quote }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
{{- if $disk.enabled }}
{{- $claim := dict "size" $disk.size "accessMode" "ReadWriteOnce" "storageClass" ($disk.storageClass | default .Values.valkey.persistence.storageClass) }}
{{- include "baton.claim" (dict "root" . "component" "etcd" "values" $claim) }}
{{- end }}
{{- end }}
