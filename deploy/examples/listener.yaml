# Copy this to /etc/firebreak, and put in your own addresses. Keys that are commented out are optional.
dir: /var/lib/firebreak/listener
listen: 192.0.2.11:7448
etcd: [192.0.2.11:2379]
schedulers: [192.0.2.11:7443]
monitor: 192.0.2.11:7444
# For /metrics, /readyz and /livez, which ask for no token.
metrics: {listen: "127.0.0.1:9464"}
#log: {level: info, format: json}

# Without this, callbacks and boards are in dir, and there can be only one listener. Files are in dir.
#storage:
#  postgres:
#    url: postgres://firebreak@db.example.com:5432/firebreak
#    password_file: postgres-password

# For callbacks from targets outside Firebreak.
#listener:
#  network:
#    domain: callbacks.example.com
#    addresses: [203.0.113.25]
