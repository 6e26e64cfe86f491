{{- if not .Values.etcd.external }}
{{- $it := dict "root" . "role" "etcd" }}
{{- $replicas := int .Values.etcd.replicas }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-etcd" .Release.Name) }}
{{- if ne (int .spec.replicas) $replicas }}
{{- fail (printf "etcd.replicas cannot be changed from %d; restore a backup into a new release instead" (int .spec.replicas)) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "firebreak.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  # No member is ready before it has found the others.
  publishNotReadyAddresses: true
  selector: {{- include "firebreak.selector" $it | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "firebreak.metadata" $it | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-etcd
  replicas: {{ $replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "firebreak.selector" $it | nindent 6 }}
  template: {{- include "firebreak.controlPod" $it | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.etcd.volume.size }}}
---
{{ include "firebreak.budget" $it }}
{{- end }}
