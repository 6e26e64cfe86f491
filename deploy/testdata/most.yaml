# Over least.yaml, every part that is off by default.
image: {tag: "1.2.3", pullSecrets: [registry]}
storage:
  postgres: {ca_file: secrets/ca.pem, connections: 16}
  s3: {region: north, prefix: one/, virtual_hosts: true}
config: {log: {level: debug}, spool_mib: 64}
env: {OTEL_EXPORTER_OTLP_ENDPOINT: "http://collector.test:4317"}
podAnnotations: {team: "red: 1"}
controlPlane:
  nodeSelector: {pool: control}
  tolerations: [{key: control, operator: Exists}]
  priorityClassName: high
etcd: {replicas: 5, volume: {storageClassName: fast}}
scheduler:
  hosts: [firebreak.test, 192.0.2.10]
  service: {type: LoadBalancer, annotations: {internal: "true"}}
monitor:
  console: {url: "https://console.test"}
listener:
  network: {domain: callbacks.test, addresses: [192.0.2.25]}
nodeagent:
  config: {nodeagent: {labels: {zone: a}, max_memory_mib: 4000000}}
proxy:
  secret: firebreak-proxy
  config: {spool_mib: 128}
