{{/* Templates with a role take (dict "root" $ "role" ROLE). */}}

{{- define "firebreak.port" -}}
{{- get (dict "etcd" 2379 "scheduler" 7443 "monitor" 7444 "nodeagent" 7445 "proxy" 7446 "listener" 7448) . -}}
{{- end -}}

{{/* A Service's full name, since the proxy uses no search domain. */}}
{{- define "firebreak.serviceName" -}}
{{- printf "%s-%s.%s.svc.%s" .root.Release.Name .role .root.Release.Namespace .root.Values.clusterDomain -}}
{{- end -}}

{{- define "firebreak.address" -}}
{{- printf "%s:%s" (include "firebreak.serviceName" .) (include "firebreak.port" .role) -}}
{{- end -}}

{{/* A service's configuration. prepare.sh replaces @POD_IP@. */}}
{{- define "firebreak.config" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- $own := get $values .role -}}

{{- $etcd := $values.etcd.external -}}
{{- $peers := dict -}}
{{- if not $etcd -}}
  {{- range until (int $values.etcd.replicas) -}}
    {{- $pod := printf "%s-etcd-%d" $root.Release.Name . -}}
    {{- $host := printf "%s.%s" $pod (include "firebreak.serviceName" (dict "root" $root "role" "etcd")) -}}
    {{- $etcd = append $etcd (printf "%s:2379" $host) -}}
    {{- $_ := set $peers $pod (printf "%s:2380" $host) -}}
  {{- end -}}
{{- end -}}

{{- $config := dict
  "dir" (printf "/var/lib/firebreak/%s" .role)
  "listen" (printf "@POD_IP@:%s" (include "firebreak.port" .role))
  "etcd" $etcd
  "schedulers" (list (include "firebreak.address" (dict "root" $root "role" "scheduler")))
  "monitor" (include "firebreak.address" (dict "root" $root "role" "monitor"))
  "metrics" (dict "listen" (printf "@POD_IP@:%d" (int $own.metricsPort))) -}}

{{- if eq .role "etcd" -}}
  {{- $_ := set $config "etcd_member" (dict "peers" $peers) -}}
{{- else if eq .role "scheduler" -}}
  {{- /* On loopback too, for kubectl port-forward. */ -}}
  {{- $_ := set $config "listen" ":7443" -}}
  {{- $_ := set $config "scheduler" (dict "bootstrap_token_file" "bootstrap.token") -}}
  {{- $_ := set $config "storage" (dict "s3" $values.storage.s3) -}}
{{- else if eq .role "monitor" -}}
  {{- $_ := set $config "storage" $values.storage -}}
  {{- with $own.console.url -}}
    {{- $_ := set $config "console" (dict "listen" "0.0.0.0:7480" "url" . "certificate" "secrets/console.pem") -}}
  {{- end -}}
{{- else if eq .role "listener" -}}
  {{- $_ := set $config "storage" (dict "postgres" $values.storage.postgres) -}}
  {{- if $own.network.domain -}}
    {{- $addresses := $own.network.addresses | default nil | required "listener.network.addresses is required with a domain" -}}
    {{- $_ := set $config "listener" (dict "network" (dict "domain" $own.network.domain "addresses" $addresses)) -}}
  {{- end -}}
{{- else if eq .role "proxy" -}}
  {{- $_ := set $config "uid" 1899999999 -}}
{{- else -}}
  {{- /* The end of the container is the end of its VMs, so it had better stop them in good order. */ -}}
  {{- $_ := set $config "nodeagent" (dict "first_uid" 1900000000 "stop_vms" true
    "proxy" "@POD_IP@:7446" "proxy_socket" "/var/lib/firebreak/proxy/attach.sock") -}}
  {{- $_ := set $config "storage" (dict "s3" $values.storage.s3) -}}
{{- end -}}

{{- if has .role (list "scheduler" "monitor" "listener") -}}
  {{- /* For its Service to stop sending it new connections. */ -}}
  {{- $_ := set $config "shutdown" (dict "delay" "5s") -}}
{{- end -}}
{{- toYaml (mergeOverwrite (deepCopy $config) (deepCopy $values.config) (deepCopy $own.config)) -}}
{{- end -}}
