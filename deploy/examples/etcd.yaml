# Copy this to /etc/firebreak, and put in your own addresses. Keys that are commented out are optional.
dir: /var/lib/firebreak/etcd
listen: 192.0.2.11:2379
etcd: [192.0.2.11:2379]
schedulers: [192.0.2.11:7443]
monitor: 192.0.2.11:7444
# For /metrics, /readyz and /livez, which ask for no token.
metrics: {listen: "127.0.0.1:9461"}
#log: {level: info, format: json}

# Every member, by the name in its certificate. Give three or five for production: the list cannot be changed later.
etcd_member:
  peers:
    control1: 192.0.2.11:2380
