groups:
  - name: ctrserve
    rules:
      - alert: NotServing
        expr: >-
          absent(ctrserve_ready) or ctrserve_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A replica is down or has no model."}
      - alert: RequestsFailing
        expr: >-
          sum by (endpoint) (rate(ctrserve_requests_total{status=~"5.."}[5m])) / sum by (endpoint) (rate(ctrserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests fail or are shed."}
      - alert: SlowScoring
        expr: >-
          histogram_quantile(0.99, sum by (endpoint, le) (rate(ctrserve_request_seconds_bucket{route="/predict"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p99 of /predict is above 50 ms."}
      - alert: VersionRefused
        expr: >-
          increase(ctrserve_swaps_total{result="refused"}[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "A worker refused a version; /admin/models has the cause."}
      - alert: JobsWaiting
        expr: >-
          max(ctrserve_jobs{state="queued"}) > 0 and max(ctrserve_job_worker_alive) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Jobs are queued and no worker is alive."}
      - alert: LogSuspect
        expr: >-
          max by (endpoint) (ctrserve_suspect_logs) > 0
        labels: {severity: warning}
        annotations: {summary: "The latest log was held as suspect; /admin/jobs says why."}
      - alert: RetrainsHeld
        expr: >-
          max by (endpoint) (ctrserve_jobs_since_activation) >= 5
        labels: {severity: warning}
        annotations: {summary: "Five retrains in a row have put no version live."}
      - alert: RedisFailing
        expr: >-
          sum(rate(ctrserve_redis_errors_total{call="read"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Redis reads fail; the store's files stand in."}
      - alert: LoggingStopped
        expr: >-
          max by (endpoint) (ctrserve_logging_stopped) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Impressions are not being logged; check the store's disk."}
      - alert: FeedStopped
        expr: >-
          max by (endpoint) (ctrserve_feed_stopped) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No events are coming, so records are scored without their counters."}
      - alert: JoinBehind
        expr: >-
          max by (endpoint) (ctrserve_join_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Feedback is not being joined, or the join has fallen behind."}
      - alert: BackgroundFailing
        expr: >-
          sum by (endpoint, task) (increase(ctrserve_background_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "In a worker, {{ $labels.task }} keeps failing; its log has the cause."}
      - alert: FilesDamaged
        expr: >-
          max by (endpoint) (ctrserve_damaged_files) > 0
        labels: {severity: warning}
        annotations: {summary: "Damaged files were set aside; /admin/live names them."}
      - alert: FieldDrifted
        expr: >-
          max by (endpoint, field) (ctrserve_drift_psi) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.field }} differs from the training data."}
      - alert: Miscalibrated
        expr: >-
          ctrserve_live_predicted_over_observed{role="active",bound="low"} > 1.1 or ctrserve_live_predicted_over_observed{role="active",bound="high"} < 0.9
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.version }} is off what was observed by over 10%."}
