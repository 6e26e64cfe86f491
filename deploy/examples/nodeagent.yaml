# Copy this to /etc/firebreak, and put in your own addresses. Keys that are commented out are optional.
dir: /var/lib/firebreak/nodeagent
listen: 192.0.2.21:7445
etcd: [192.0.2.11:2379]
schedulers: [192.0.2.11:7443]
monitor: 192.0.2.11:7444
# For /metrics, /readyz and /livez, which ask for no token.
metrics: {listen: "127.0.0.1:9466"}
#log: {level: info, format: json}

nodeagent:
  # VMs run as the 4,096 users from here up, which need no accounts.
  first_uid: 1900000000
  proxy: 192.0.2.21:7446
  proxy_socket: /var/lib/firebreak/proxy/attach.sock
  #driver: firecracker
  #labels: {zone: a}
  #max_memory_mib: 262144

# For durable snapshots. Files are in dir.
#storage:
#  s3:
#    endpoint: https://s3.example.com
#    bucket: firebreak
#    credentials_file: s3.yaml
