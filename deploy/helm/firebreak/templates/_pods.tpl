{{/* Templates with a role take (dict "root" $ "role" ROLE). The role of a host's pod is "host". */}}

{{- define "firebreak.selector" -}}
app.kubernetes.io/name: firebreak
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end -}}

{{- define "firebreak.metadata" -}}
name: {{ .root.Release.Name }}-{{ .name | default .role }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "firebreak.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end -}}

{{- define "firebreak.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* What every pod has. It also takes "placement". */}}
{{- define "firebreak.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 60
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .placement.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .placement.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") (.placement.nodeSelector | default dict)) | nindent 2 }}
{{- end -}}

{{/* A container's security context, given the capabilities that it has. */}}
{{- define "firebreak.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end -}}

{{/* The init container, but for its command, mounts and security context. */}}
{{- define "firebreak.prepare" -}}
name: prepare
{{ include "firebreak.image" . }}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
resources:
  requests: {cpu: 50m, memory: 64Mi}
{{- end -}}

{{/* A service's container, but for its mounts and security context. It also takes "metrics", the port's name. */}}
{{- define "firebreak.container" -}}
{{- $own := get .root.Values .role -}}
{{- $metrics := .metrics | default "metrics" -}}
name: {{ .role }}
{{ include "firebreak.image" .root }}
command: [firebreak, serve, {{ .role }}, --config, /etc/firebreak/{{ .role }}.yaml]
{{- with .root.Values.env }}
env:
  {{- range $name, $value := . }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
{{- end }}
ports:
  - {name: {{ .role }}, containerPort: {{ include "firebreak.port" .role }}}
  - {name: {{ $metrics }}, containerPort: {{ int $own.metricsPort }}}
resources: {{- toYaml $own.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
readinessProbe:
  httpGet: {path: /readyz, port: {{ $metrics }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- /* To restart a nodeagent that is only slow would end every VM on its host. */}}
{{- if ne .role "nodeagent" }}
livenessProbe:
  httpGet: {path: /livez, port: {{ $metrics }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
{{- end -}}

{{/* The template of a pod of the control plane. */}}
{{- define "firebreak.controlPod" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .role -}}
{{- $hosts := list -}}
{{- if eq .role "etcd" -}}
  {{- $hosts = list (printf "$(POD_NAME).%s" (include "firebreak.serviceName" .)) -}}
{{- else if eq .role "scheduler" -}}
  {{- $name := printf "%s-scheduler" .root.Release.Name -}}
  {{- $hosts = concat (list (include "firebreak.serviceName" .) (printf "%s.%s" $name .root.Release.Namespace) $name "localhost" "127.0.0.1") $own.hosts -}}
{{- end -}}
metadata:
  labels: {{- include "firebreak.selector" . | nindent 4 }}
  {{- /* So that a change to its own configuration, and to no other, replaces it. */}}
  annotations: {{- toYaml (merge (dict "checksum/config" (include "firebreak.config" . | sha256sum)) $values.podAnnotations) | nindent 4 }}
spec:
  {{- include "firebreak.pod" (dict "root" .root "placement" $values.controlPlane) | nindent 2 }}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: {{ quote $values.hosts.label }}, operator: DoesNotExist}]
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "firebreak.selector" . | nindent 10 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    {{- if and (eq .role "listener") $values.listener.network.domain }}
    sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
    {{- end }}
  initContainers:
    - {{ include "firebreak.prepare" .root | indent 6 | trim }}
      command: [sh, /etc/firebreak-chart/prepare.sh, {{ .role }}{{ range $hosts }}, --host, {{ quote . }}{{ end }}]
      {{- include "firebreak.confined" list | nindent 6 }}
      volumeMounts:
        - {name: chart, mountPath: /etc/firebreak-chart, readOnly: true}
        - {name: cluster, mountPath: /etc/firebreak-cluster, readOnly: true}
        - {name: config, mountPath: /etc/firebreak}
        - {name: state, mountPath: /var/lib/firebreak}
  containers:
    - {{ include "firebreak.container" . | indent 6 | trim }}
      {{- include "firebreak.confined" list | nindent 6 }}
      volumeMounts:
        - {name: config, mountPath: /etc/firebreak, readOnly: true}
        - {name: state, mountPath: /var/lib/firebreak}
        - {name: tmp, mountPath: /tmp}
        {{- if $own.secret }}
        - {name: secrets, mountPath: /var/lib/firebreak/{{ .role }}/secrets, readOnly: true}
        {{- end }}
  volumes:
    - {name: chart, configMap: {name: {{ .root.Release.Name }}-config}}
    - {name: config, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- if ne .role "etcd" }}
    - {name: state, emptyDir: {}}
    {{- end }}
    {{- with $own.secret }}
    - {name: secrets, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
    {{- end }}
    - name: cluster
      secret:
        secretName: {{ quote $values.clusterSecret }}
        defaultMode: 0440
        {{- if ne .role "scheduler" }}
        items:
          - {key: ca.pem, path: ca.pem}
          - {key: authority.pem, path: authority.pem}
        {{- end }}
{{- end -}}

{{/* A Service's type and annotations come from "options". It also takes "name" and "ports". */}}
{{- define "firebreak.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "firebreak.metadata" . | nindent 2 }}
  {{- with .options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .options.type }}
  {{- if ne .options.type "ClusterIP" }}
  {{- /* Keeps each client's address, by which the listener knows a target. */}}
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "firebreak.selector" . | nindent 4 }}
  ports: {{- toYaml .ports | nindent 4 }}
{{- end -}}

{{- define "firebreak.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "firebreak.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "firebreak.selector" . | nindent 6 }}
{{- end -}}
