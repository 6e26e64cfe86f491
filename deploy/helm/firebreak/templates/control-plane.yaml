{{- range list "scheduler" "monitor" "listener" }}
{{- $it := dict "root" $ "role" . }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "firebreak.metadata" $it | nindent 2 }}
spec:
  replicas: {{ int (get $.Values .).replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "firebreak.selector" $it | nindent 6 }}
  template: {{- include "firebreak.controlPod" $it | nindent 4 }}
---
{{ include "firebreak.budget" $it }}
{{- end }}
