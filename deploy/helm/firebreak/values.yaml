# docs/deploy.md describes the chart. It makes no Secret, so Helm's records hold no key.

# Build it from deploy/Containerfile, and push it to a registry of your own.
image:
  repository: ""
  # By default the chart's appVersion. A digest may follow, after an @.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The Secret with the files that `firebreak cluster init` made.
clusterSecret: firebreak-cluster
clusterDomain: cluster.local

# As in a service's configuration. Both are required, since only etcd and the hosts have disks that last.
# Each service that uses one reads its password or key from its own `secret`, below.
storage:
  postgres:
    url: ""
    password_file: secrets/postgres-password
  s3:
    endpoint: ""
    bucket: ""
    credentials_file: secrets/s3.yaml

# Merged into every service's configuration, such as {log: {level: debug}}.
config: {}
# For every service, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}
# For every pod.
podAnnotations: {}

# Each service below has:
#   config       merged into its configuration
#   secret       a Secret whose files it finds in secrets/, in its directory
#   metricsPort  for /metrics, /readyz and /livez
#   resources    as in a container

controlPlane:
  # Its pods never run on a host of VMs, since each is given the CA's key while it starts.
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

etcd:
  # The addresses of members that run elsewhere, as `firebreak serve etcd`. With any, the chart runs none.
  external: []
  # It cannot be changed later.
  replicas: 3
  volume: {size: 8Gi, storageClassName: ""}
  config: {}
  metricsPort: 9461
  resources:
    requests: {cpu: 500m, memory: 1Gi}

scheduler:
  replicas: 2
  # Further names and addresses by which clients reach the API. Their TLS must end in the scheduler.
  hosts: []
  service: {type: ClusterIP, annotations: {}}
  config: {}
  secret: firebreak-s3
  metricsPort: 9462
  resources:
    requests: {cpu: 500m, memory: 256Mi}

monitor:
  replicas: 2
  # With a url it serves the console, and its secret must have console.pem.
  console:
    url: ""
    service: {type: ClusterIP, annotations: {}}
  config: {}
  secret: firebreak-monitor
  metricsPort: 9463
  resources:
    requests: {cpu: "1", memory: 512Mi}

listener:
  replicas: 2
  # With a domain and addresses it faces a network, on ports 25, 53, 80 and 443.
  network:
    domain: ""
    addresses: []
    service: {type: LoadBalancer, annotations: {}}
  config: {}
  secret: firebreak-listener
  metricsPort: 9464
  resources:
    requests: {cpu: 250m, memory: 256Mi}

# One pod on each host, with its nodeagent and its proxy. Its VMs end with the nodeagent's container.
hosts:
  enabled: true
  # Hosts are the nodes that have this label, with any value.
  label: firebreak/host
  # On the node. It has the host's certificates, snapshots and disks.
  dataDir: /var/lib/firebreak
  tolerations:
    - {key: firebreak/host, operator: Exists}
  priorityClassName: ""

nodeagent:
  config: {}
  secret: firebreak-s3
  metricsPort: 9466
  resources:
    requests: {cpu: 500m, memory: 512Mi}

proxy:
  config: {}
  secret: ""
  metricsPort: 9465
  resources:
    requests: {cpu: "1", memory: 512Mi}
