# Scrape each role as a job of its own: hatchway-control, hatchway-proxy and hatchway-netgtw.
# docs/operating.md says what to do about each alert.
groups:
  - name: hatchway-recording
    rules:
      - record: outcome:hatchway_requests:rate5m
        expr: sum by (outcome) (rate(hatchway_request_duration_seconds_count[5m]))
      # Requests that failed on Hatchway's side: not refusals of the client, and not the app's own faults.
      - record: hatchway:failed_requests:ratio5m
        expr: |
          (sum(outcome:hatchway_requests:rate5m{outcome=~"unavailable|outcome_unknown|endpoint_unverified|route_denied"}) or vector(0))
          / sum(outcome:hatchway_requests:rate5m)
      - record: stage:hatchway_stage_duration_seconds:p50_5m
        expr: histogram_quantile(0.5, sum by (stage, le) (rate(hatchway_stage_duration_seconds_bucket[5m])))
      - record: stage:hatchway_stage_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (stage, le) (rate(hatchway_stage_duration_seconds_bucket[5m])))
      - record: job:hatchway_cpu_seconds_per_request:ratio5m
        expr: |
          sum by (job) (rate(process_cpu_seconds_total{job=~"hatchway-.*"}[5m])) / scalar(sum(outcome:hatchway_requests:rate5m))

  - name: hatchway-alerts
    rules:
      - alert: HatchwayPartDown
        expr: up{job=~"hatchway-.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A part does not answer its scrape."}
      - alert: HatchwayRequestsFailing
        expr: hatchway:failed_requests:ratio5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests fail on Hatchway's side."}
      - alert: HatchwayFeedSilent
        expr: time() - hatchway_feed_heard_timestamp_seconds > 30
        labels: {severity: critical}
        annotations: {summary: "A receiver has not heard from control for 30 seconds."}
      - alert: HatchwayEndpointRefused
        expr: |
          sum(hatchway_admissions_total{checkpoint="bridge", verdict="deny", reason!="unreachable"})
          > (sum(hatchway_admissions_total{checkpoint="bridge", verdict="deny", reason!="unreachable"} offset 10m) or vector(0))
        labels: {severity: critical}
        annotations: {summary: "A socket led to something other than the registered execution."}
      - alert: HatchwayClockOffset
        expr: abs(hatchway_clock_offset_seconds) > 5
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A receiver's clock is over 5 seconds from control's."}
      - alert: HatchwayBundleBehind
        expr: hatchway_key_bundle_serial < scalar(max(hatchway_key_bundle_serial))
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A receiver holds an old key bundle."}
      - alert: HatchwayRotationOverdue
        expr: time() - hatchway_signing_key_since_timestamp_seconds > hatchway_key_rotation_interval_seconds + 600
        labels: {severity: warning}
        annotations: {summary: "The signing key was due to be rotated 10 minutes ago."}
      - alert: HatchwayUpdateRefused
        expr: increase(hatchway_updates_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A key bundle or a public certificate was refused."}
      - alert: HatchwayCertificateExpiring
        expr: hatchway_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        labels: {severity: warning}
        annotations: {summary: "A certificate expires within a week."}
      - alert: HatchwayWebhookFailing
        expr: rate(hatchway_webhook_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Calls to the orchestrator keep failing."}
      - alert: HatchwaySlowStage
        expr: stage:hatchway_stage_duration_seconds:p99_5m{stage=~"resolve|tunnel_open"} > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Getting a grant or a tunnel takes over 250 ms at the 99th percentile."}
      - alert: HatchwayDescriptorsLow
        expr: process_open_fds{job=~"hatchway-.*"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A part has used 80% of its file descriptors."}
