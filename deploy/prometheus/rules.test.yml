# Run with `promtool test rules`. Each alert is quiet at the first time, and fires at the second.
rule_files: [rules.yml]
evaluation_interval: 1m
group_eval_order: [hatchway-recording, hatchway-alerts]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hatchway-proxy"}', values: '1x5 0x20'}
      - {series: 'up{job="other"}', values: '0x25'}
    alert_rule_test:
      - {alertname: HatchwayPartDown, eval_time: 5m}
      - alertname: HatchwayPartDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: hatchway-proxy}
            exp_annotations: {summary: "A part does not answer its scrape."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_request_duration_seconds_count{outcome="ok"}', values: '0+1000x30'}
      - {series: 'hatchway_request_duration_seconds_count{outcome="unauthorized"}', values: '0+500x30'}
      - {series: 'hatchway_request_duration_seconds_count{outcome="unavailable"}', values: '0x12 50+50x18'}
    alert_rule_test:
      - {alertname: HatchwayRequestsFailing, eval_time: 12m}
      - alertname: HatchwayRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Over 1% of requests fail on Hatchway's side."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_feed_heard_timestamp_seconds', values: '0+60x5 300x10'}
    alert_rule_test:
      - {alertname: HatchwayFeedSilent, eval_time: 5m}
      - alertname: HatchwayFeedSilent
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A receiver has not heard from control for 30 seconds."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_admissions_total{checkpoint="bridge", verdict="deny", reason="unreachable"}', values: '0+1x20'}
      - {series: 'hatchway_admissions_total{checkpoint="bridge", verdict="deny", reason="vmm_process"}', values: '_x10 1x10'}
    alert_rule_test:
      - {alertname: HatchwayEndpointRefused, eval_time: 5m}
      - alertname: HatchwayEndpointRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A socket led to something other than the registered execution."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_clock_offset_seconds', values: '1x5 -6x10'}
    alert_rule_test:
      - {alertname: HatchwayClockOffset, eval_time: 5m}
      - alertname: HatchwayClockOffset
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A receiver's clock is over 5 seconds from control's."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_key_bundle_serial{job="hatchway-control"}', values: '1x5 2x10'}
      - {series: 'hatchway_key_bundle_serial{job="hatchway-netgtw"}', values: '1x16'}
    alert_rule_test:
      - {alertname: HatchwayBundleBehind, eval_time: 7m}
      - alertname: HatchwayBundleBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: hatchway-netgtw}
            exp_annotations: {summary: "A receiver holds an old key bundle."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_signing_key_since_timestamp_seconds', values: '0x30'}
      - {series: 'hatchway_key_rotation_interval_seconds', values: '600x30'}
    alert_rule_test:
      - {alertname: HatchwayRotationOverdue, eval_time: 19m}
      - alertname: HatchwayRotationOverdue
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The signing key was due to be rotated 10 minutes ago."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_updates_refused_total{what="bundle"}', values: '0x5 1x10'}
    alert_rule_test:
      - {alertname: HatchwayUpdateRefused, eval_time: 5m}
      - alertname: HatchwayUpdateRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, what: bundle}
            exp_annotations: {summary: "A key bundle or a public certificate was refused."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_certificate_expiry_timestamp_seconds{certificate="public"}', values: '605400x20'}
    alert_rule_test:
      - {alertname: HatchwayCertificateExpiring, eval_time: 9m}
      - alertname: HatchwayCertificateExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, certificate: public}
            exp_annotations: {summary: "A certificate expires within a week."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_webhook_failures_total{ask="wake"}', values: '0 1x14 2+1x20'}
    alert_rule_test:
      - {alertname: HatchwayWebhookFailing, eval_time: 14m}
      - alertname: HatchwayWebhookFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, ask: wake}
            exp_annotations: {summary: "Calls to the orchestrator keep failing."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_stage_duration_seconds_bucket{stage="resolve", le="0.25"}', values: '0+100x12 1200x20'}
      - {series: 'hatchway_stage_duration_seconds_bucket{stage="resolve", le="1"}', values: '0+100x33'}
      - {series: 'hatchway_stage_duration_seconds_bucket{stage="resolve", le="+Inf"}', values: '0+100x33'}
    alert_rule_test:
      - {alertname: HatchwaySlowStage, eval_time: 12m}
      - alertname: HatchwaySlowStage
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, stage: resolve}
            exp_annotations: {summary: "Getting a grant or a tunnel takes over 250 ms at the 99th percentile."}
  - interval: 1m
    input_series:
      - {series: 'process_open_fds{job="hatchway-proxy"}', values: '700x6 900x10'}
      - {series: 'process_max_fds{job="hatchway-proxy"}', values: '1000x17'}
    alert_rule_test:
      - {alertname: HatchwayDescriptorsLow, eval_time: 6m}
      - alertname: HatchwayDescriptorsLow
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, job: hatchway-proxy}
            exp_annotations: {summary: "A part has used 80% of its file descriptors."}
  - interval: 1m
    input_series:
      - {series: 'hatchway_request_duration_seconds_count{outcome="ok"}', values: '0+240x10'}
      - {series: 'process_cpu_seconds_total{job="hatchway-proxy"}', values: '0+30x10'}
    promql_expr_test:
      - expr: job:hatchway_cpu_seconds_per_request:ratio5m
        eval_time: 10m
        exp_samples: [{labels: 'job:hatchway_cpu_seconds_per_request:ratio5m{job="hatchway-proxy"}', value: 0.125}]
      - expr: hatchway:failed_requests:ratio5m
        eval_time: 10m
        exp_samples: [{labels: 'hatchway:failed_requests:ratio5m', value: 0}]
