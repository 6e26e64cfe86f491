# Copy this to /etc/firebreak, and put in your own addresses. Keys that are commented out are optional.
dir: /var/lib/firebreak/scheduler
listen: 192.0.2.11:7443
etcd: [192.0.2.11:2379]
schedulers: [192.0.2.11:7443]
monitor: 192.0.2.11:7444
# For /metrics, /readyz and /livez, which ask for no token.
metrics: {listen: "127.0.0.1:9462"}
#log: {level: info, format: json}

scheduler:
  bootstrap_token_file: bootstrap.token

# For durable snapshots. Files are in dir.
#storage:
#  s3:
#    endpoint: https://s3.example.com
#    bucket: firebreak
#    credentials_file: s3.yaml
