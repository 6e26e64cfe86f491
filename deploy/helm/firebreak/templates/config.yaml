{{- if gt (len .Release.Name) 40 }}
{{- fail "the release's name may have at most 40 characters, since pods and certificates are named after it" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "firebreak.metadata" (dict "root" . "role" "config") | nindent 2 }}
data:
  prepare.sh: | {{- .Files.Get "files/prepare.sh" | nindent 4 }}
  {{- range list "etcd" "scheduler" "monitor" "listener" "proxy" "nodeagent" }}
  {{ . }}.yaml: | {{- include "firebreak.config" (dict "root" $ "role" .) | nindent 4 }}
  {{- end }}
