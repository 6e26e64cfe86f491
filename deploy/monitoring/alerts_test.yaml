# Run by `promtool test rules`. Each alert is seen to rest, and then to fire.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="firebreak",instance="a"}', values: 1x10 0x10}
      - {series: 'up{job="another",instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: FirebreakServiceDown, eval_time: 12m}
      - alertname: FirebreakServiceDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: firebreak, instance: a}
            exp_annotations: {summary: "a does not answer Prometheus."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_ready{instance="a"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: FirebreakServiceNotReady, eval_time: 15m}
      - alertname: FirebreakServiceNotReady
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a is not ready. Its /readyz names the check that fails."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_check_passing{instance="a",check="etcd"}', values: 1x10 0x10}
      - {series: 'firebreak_check_passing{instance="a",check="disk"}', values: 0x20}
    alert_rule_test:
      - {alertname: FirebreakEtcdUnreachable, eval_time: 11m}
      - alertname: FirebreakEtcdUnreachable
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, check: etcd}
            exp_annotations: {summary: "a cannot reach a quorum of etcd."}
  - interval: 1m
    input_series:
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="a"}', values: 70x10 90x10}
      - {series: 'etcd_server_quota_backend_bytes{instance="a"}', values: 100x20}
      - {series: 'firebreak_ready{instance="a"}', values: 1x20}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="not-ours"}', values: 90x20}
      - {series: 'etcd_server_quota_backend_bytes{instance="not-ours"}', values: 100x20}
    alert_rule_test:
      - {alertname: FirebreakEtcdNearlyFull, eval_time: 10m}
      - alertname: FirebreakEtcdNearlyFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "etcd on a has used 80% of its quota. At the quota it refuses writes."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_leader{instance="a"}', values: 1x10 0x10}
      - {series: 'firebreak_leader{instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: FirebreakNoLeader, eval_time: 10m}
      - alertname: FirebreakNoLeader
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No scheduler reconciles, so nothing that a crash interrupted is finished."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_certificate_renewal_timestamp_seconds{instance="a"}', values: 600x40}
      - {series: 'firebreak_certificate_renewal_timestamp_seconds{instance="b"}', values: 600x10 9000x30}
    alert_rule_test:
      - {alertname: FirebreakCertificateNotRenewed, eval_time: 20m}
      - alertname: FirebreakCertificateNotRenewed
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a has not managed to renew its certificate."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_certificate_expiry_timestamp_seconds{instance="a"}', values: 259800x20}
      - {series: 'firebreak_certificate_expiry_timestamp_seconds{instance="short-lived"}', values: 7200x20}
      - {series: 'firebreak_certificate_renewal_timestamp_seconds{instance="short-lived"}', values: 3600x20}
    alert_rule_test:
      - {alertname: FirebreakCertificateExpiring, eval_time: 10m}
      - alertname: FirebreakCertificateExpiring
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The certificate of a ends within three days."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_disk_free_bytes{instance="a"}', values: 20x10 5x10}
      - {series: 'firebreak_disk_size_bytes{instance="a"}', values: 100x20}
    alert_rule_test:
      - {alertname: FirebreakDiskLow, eval_time: 10m}
      - alertname: FirebreakDiskLow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The disk of a is over 90% full."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_calls_total{instance="a",method="firebreak.v1.SandboxService/CreateSandbox",code="OK"}', values: 0+100x30}
      - {series: 'firebreak_calls_total{instance="a",method="firebreak.v1.SandboxService/CreateSandbox",code="NotFound"}', values: 0+100x30}
      - {series: 'firebreak_calls_total{instance="a",method="firebreak.v1.SandboxService/CreateSandbox",code="Internal"}', values: 0x14 0+50x15}
    alert_rule_test:
      - {alertname: FirebreakCallsFailing, eval_time: 14m}
      - alertname: FirebreakCallsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Over 5% of calls to a fail through no fault of their callers."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_call_duration_seconds_bucket{method="firebreak.v1.SandboxService/CreateSandbox",le="5"}', values: 0+10x14 140x15}
      - {series: 'firebreak_call_duration_seconds_bucket{method="firebreak.v1.SandboxService/CreateSandbox",le="10"}', values: 0+10x30}
      - {series: 'firebreak_call_duration_seconds_bucket{method="firebreak.v1.SandboxService/CreateSandbox",le="+Inf"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: FirebreakCreatesSlow, eval_time: 14m}
      - alertname: FirebreakCreatesSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "One create in twenty takes more than 5 s."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_capacity_vms{part="used"}', values: 50x30}
      - {series: 'firebreak_capacity_vms{part="free"}', values: 50x30}
      - {series: 'firebreak_capacity_memory_bytes{part="used"}', values: 50x14 95x15}
      - {series: 'firebreak_capacity_memory_bytes{part="free"}', values: 50x14 5x15}
    alert_rule_test:
      - {alertname: FirebreakCapacityLow, eval_time: 14m}
      - alertname: FirebreakCapacityLow
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Under 10% of the places for VMs, or of the memory for them, is free."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_hosts{state="down"}', values: 0x10 1x10}
      - {series: 'firebreak_hosts{state="cordoned"}', values: 1x20}
    alert_rule_test:
      - {alertname: FirebreakHostUnusable, eval_time: 10m}
      - alertname: FirebreakHostUnusable
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, state: down}
            exp_annotations: {summary: "A host takes no sandboxes: its state is down."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_sandboxes_lost_total{instance="a"}', values: 0x10 3x10}
    alert_rule_test:
      - {alertname: FirebreakSandboxesLost, eval_time: 10m}
      - alertname: FirebreakSandboxesLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Sandboxes have been given up with their host."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_spool_wait_seconds{instance="a"}', values: 1x10 20x10}
      - {series: 'firebreak_spool_fullest_ratio{instance="a"}', values: 0.5x20}
    alert_rule_test:
      - {alertname: FirebreakSpoolBehind, eval_time: 10m}
      - alertname: FirebreakSpoolBehind
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Evidence is piling up on a. Engagements may soon stall."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_stalled_engagements{instance="a",reason="unread"}', values: 0x10 2x10}
    alert_rule_test:
      - {alertname: FirebreakEngagementsStalled, eval_time: 10m}
      - alertname: FirebreakEngagementsStalled
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, reason: unread}
            exp_annotations: {summary: "a has stalled engagements, whose spools are unread."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_events_total{instance="a",stage="lost"}', values: 0x10 7x10}
      - {series: 'firebreak_events_total{instance="a",stage="sent"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: FirebreakEvidenceLost, eval_time: 10m}
      - alertname: FirebreakEvidenceLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Events did not fit in the spool of a. The log has a gap."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_alerts_total{detector="bypass",action="pause-engagement"}', values: 0x10 1x10}
      - {series: 'firebreak_alerts_total{detector="denied",action="alert"}', values: 0+5x20}
    alert_rule_test:
      - {alertname: FirebreakBypass, eval_time: 10m}
      - alertname: FirebreakBypass
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Traffic has passed that policy does not allow."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_halts_in_force{scope="platform"}', values: 0x10 1x10}
      - {series: 'firebreak_halts_in_force{scope="engagement"}', values: 4x20}
    alert_rule_test:
      - {alertname: FirebreakPlatformHalted, eval_time: 10m}
      - alertname: FirebreakPlatformHalted
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Every tenant is halted."}
  - interval: 1m
    input_series:
      - {series: 'firebreak_hold_duration_seconds_count{outcome="timed_out"}', values: 0+1x15 20+5x10}
      - {series: 'firebreak_hold_duration_seconds_count{outcome="approved"}', values: 0+50x25}
    alert_rule_test:
      - {alertname: FirebreakHoldsUnanswered, eval_time: 15m}
      - alertname: FirebreakHoldsUnanswered
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Over 20 holds have timed out in 15 minutes. Nobody may be watching them."}
