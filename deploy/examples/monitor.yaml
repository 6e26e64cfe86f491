# Copy this to /etc/firebreak, and put in your own addresses. Keys that are commented out are optional.
dir: /var/lib/firebreak/monitor
listen: 192.0.2.11:7444
etcd: [192.0.2.11:2379]
schedulers: [192.0.2.11:7443]
monitor: 192.0.2.11:7444
# For /metrics, /readyz and /livez, which ask for no token.
metrics: {listen: "127.0.0.1:9463"}
#log: {level: info, format: json}

# Without these, evidence is in dir, and there can be only one monitor. Files are in dir.
#storage:
#  postgres:
#    url: postgres://firebreak@db.example.com:5432/firebreak
#    password_file: postgres-password
#  s3:
#    endpoint: https://s3.example.com
#    bucket: firebreak
#    credentials_file: s3.yaml

#console:
#  listen: 192.0.2.11:7480
#  url: https://console.example.com:7480
#  certificate: console.pem
