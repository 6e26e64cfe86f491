# Prometheus alert rules for one cluster. docs/observability.md says what to do about each, and alerts_test.yaml tests them.
groups:
  - name: firebreak-service
    rules:
      - alert: FirebreakServiceDown
        expr: up{job=~".*firebreak.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."
      - alert: FirebreakServiceNotReady
        expr: firebreak_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz names the check that fails."
      - alert: FirebreakEtcdUnreachable
        expr: firebreak_check_passing{check="etcd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach a quorum of etcd."
      - alert: FirebreakEtcdNearlyFull
        expr: etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes > 0.8 and on (instance) firebreak_ready
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "etcd on {{ $labels.instance }} has used 80% of its quota. At the quota it refuses writes."
      - alert: FirebreakNoLeader
        expr: max(firebreak_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No scheduler reconciles, so nothing that a crash interrupted is finished."
      - alert: FirebreakCertificateNotRenewed
        expr: firebreak_certificate_renewal_timestamp_seconds < time()
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not managed to renew its certificate."
      - alert: FirebreakCertificateExpiring
        expr: |-
          firebreak_certificate_expiry_timestamp_seconds - time() < 3 * 86400
          unless firebreak_certificate_renewal_timestamp_seconds > time()
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The certificate of {{ $labels.instance }} ends within three days."
      - alert: FirebreakDiskLow
        expr: firebreak_disk_free_bytes / firebreak_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is over 90% full."
      - alert: FirebreakCallsFailing
        expr: |-
          sum by (instance) (rate(firebreak_calls_total{code=~"Internal|Unknown|Unavailable|DataLoss"}[5m]))
          / sum by (instance) (rate(firebreak_calls_total{method=~"firebreak.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of calls to {{ $labels.instance }} fail through no fault of their callers."
  - name: firebreak-capacity
    rules:
      - alert: FirebreakCreatesSlow
        expr: |-
          histogram_quantile(0.95, sum by (le) (rate(firebreak_call_duration_seconds_bucket{method="firebreak.v1.SandboxService/CreateSandbox"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One create in twenty takes more than 5 s."
      - alert: FirebreakCapacityLow
        expr: |-
          sum(firebreak_capacity_vms{part="free"}) / sum(firebreak_capacity_vms) < 0.1
          or sum(firebreak_capacity_memory_bytes{part="free"}) / sum(firebreak_capacity_memory_bytes) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Under 10% of the places for VMs, or of the memory for them, is free."
      - alert: FirebreakHostUnusable
        expr: sum by (state) (firebreak_hosts{state=~"down|lost|disk_full"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A host takes no sandboxes: its state is {{ $labels.state }}."
      - alert: FirebreakSandboxesLost
        expr: sum(increase(firebreak_sandboxes_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Sandboxes have been given up with their host."
  - name: firebreak-evidence
    rules:
      - alert: FirebreakSpoolBehind
        expr: firebreak_spool_wait_seconds > 10 or firebreak_spool_fullest_ratio > 0.6
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Evidence is piling up on {{ $labels.instance }}. Engagements may soon stall."
      - alert: FirebreakEngagementsStalled
        expr: firebreak_stalled_engagements > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stalled engagements, whose spools are {{ $labels.reason }}."
      - alert: FirebreakEvidenceLost
        expr: sum by (instance) (increase(firebreak_events_total{stage="lost"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Events did not fit in the spool of {{ $labels.instance }}. The log has a gap."
  - name: firebreak-containment
    rules:
      - alert: FirebreakBypass
        expr: sum(increase(firebreak_alerts_total{detector="bypass"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Traffic has passed that policy does not allow."
      - alert: FirebreakPlatformHalted
        expr: max(firebreak_halts_in_force{scope="platform"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "Every tenant is halted."
      - alert: FirebreakHoldsUnanswered
        expr: sum(increase(firebreak_hold_duration_seconds_count{outcome="timed_out"}[15m])) > 20
        labels: {severity: info}
        annotations:
          summary: "Over 20 holds have timed out in 15 minutes. Nobody may be watching them."
