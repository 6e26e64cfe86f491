{{- if .Values.hosts.enabled }}
{{- $it := dict "root" . "role" "host" }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "firebreak.metadata" $it | nindent 2 }}
spec:
  # A pod's end is the end of its VMs, so no upgrade replaces one. Drain the host, and then delete its pod.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "firebreak.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "firebreak.selector" $it | nindent 8 }}
      annotations: {{- toYaml (merge (dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "false") .Values.podAnnotations) | nindent 8 }}
    spec:
      {{- include "firebreak.pod" (dict "root" . "placement" .Values.hosts) | nindent 6 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: {{ quote .Values.hosts.label }}, operator: Exists}]
      # So that the proxy knows the node's addresses, which no scope may open, and can send from any of them.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext: {runAsUser: 0, runAsGroup: 0}
      initContainers:
        - {{ include "firebreak.prepare" . | indent 10 | trim }}
          command: [sh, /etc/firebreak-chart/prepare.sh, host]
          {{- include "firebreak.confined" (list "DAC_OVERRIDE" "FOWNER") | nindent 10 }}
          volumeMounts:
            - {name: chart, mountPath: /etc/firebreak-chart, readOnly: true}
            - {name: config, mountPath: /etc/firebreak}
            - {name: nodeagent, mountPath: /var/lib/firebreak/nodeagent}
            - {name: proxy, mountPath: /var/lib/firebreak/proxy}
            {{- if .Values.proxy.secret }}
            - {name: proxy-secrets, mountPath: /etc/firebreak-proxy, readOnly: true}
            {{- end }}
      containers:
        - {{ include "firebreak.container" (dict "root" . "role" "proxy" "metrics" "metrics-proxy") | indent 10 | trim }}
          # Kubernetes gives capabilities to root alone. So it starts as root, and keeps just NET_RAW when it becomes its user.
          {{- include "firebreak.confined" (list "NET_RAW" "CHOWN" "DAC_OVERRIDE" "SETGID" "SETPCAP" "SETUID" "SYS_CHROOT") | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/firebreak, readOnly: true}
            - {name: proxy, mountPath: /var/lib/firebreak/proxy}
        - {{ include "firebreak.container" (dict "root" . "role" "nodeagent") | indent 10 | trim }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/firebreak, readOnly: true}
            - {name: nodeagent, mountPath: /var/lib/firebreak/nodeagent}
            - {name: proxy, mountPath: /var/lib/firebreak/proxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.nodeagent.secret }}
            - {name: nodeagent-secrets, mountPath: /var/lib/firebreak/nodeagent/secrets, readOnly: true}
            {{- end }}
      volumes:
        - {name: chart, configMap: {name: {{ .Release.Name }}-config}}
        - {name: config, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $role := list "nodeagent" "proxy" }}
        - {name: {{ $role }}, hostPath: {path: {{ $.Values.hosts.dataDir }}/{{ $role }}, type: DirectoryOrCreate}}
        {{- with (get $.Values $role).secret }}
        - {name: {{ $role }}-secrets, secret: {secretName: {{ quote . }}, defaultMode: 0400}}
        {{- end }}
        {{- end }}
{{- end }}
