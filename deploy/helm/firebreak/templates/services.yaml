{{- /* Proxies find each listener through etcd, at its pod's address, so the mesh needs no Service for those. */ -}}
{{ include "firebreak.service" (dict "root" . "role" "scheduler" "options" .Values.scheduler.service "ports" (list (dict "name" "api" "port" 7443))) }}
---
{{ include "firebreak.service" (dict "root" . "role" "monitor" "options" (dict "type" "ClusterIP") "ports" (list (dict "name" "mesh" "port" 7444))) }}
{{- if .Values.monitor.console.url }}
---
{{ include "firebreak.service" (dict "root" . "role" "monitor" "name" "console" "options" .Values.monitor.console.service
  "ports" (list (dict "name" "https" "port" 443 "targetPort" 7480))) }}
{{- end }}
{{- if .Values.listener.network.domain }}
---
{{ include "firebreak.service" (dict "root" . "role" "listener" "name" "callbacks" "options" .Values.listener.network.service
  "ports" (list (dict "name" "smtp" "port" 25) (dict "name" "dns" "port" 53 "protocol" "UDP") (dict "name" "dns-tcp" "port" 53)
    (dict "name" "http" "port" 80) (dict "name" "https" "port" 443))) }}
{{- end }}
