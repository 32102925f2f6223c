# Prometheus alerting rules for millpond, to adapt to your needs.
# Servers that share a database report the same queues, so the rules merge their series with `max by`.
groups:
  - name: millpond
    rules:
      - alert: MillpondDown
        expr: up{job="millpond"} == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} does not answer, or its storage has failed"

      - alert: JobsAreWaiting
        expr: max by (queue) (millpond_oldest_ready_seconds unless millpond_paused == 1) > 300
        for: 5m
        annotations:
          summary: "A job has waited {{ $value | humanizeDuration }} in {{ $labels.queue }}; `millpond why` says for what"

      - alert: JobsHaveDied
        # On a server with many queues, a queue may have no series until it has dead jobs. The `or` covers that case.
        expr: >-
          max by (queue) (delta(millpond_messages{state="dead"}[15m])) > 0
          or (max by (queue) (millpond_messages{state="dead"}) > 0
            unless max by (queue) (max_over_time(millpond_messages{state="dead"}[1h] offset 15m)))
        annotations:
          summary: "Jobs have died in {{ $labels.queue }}; see `millpond queue errors`"

      - alert: AttemptsAreFailing
        # Every attempt that is not acked counts as failed, since a worker that crashes or hangs sends no nack.
        expr: 1 - sum by (queue) (rate(millpond_acked_total[5m])) / sum by (queue) (rate(millpond_delivered_total[5m])) > 0.2
        for: 10m
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts in {{ $labels.queue }} fail"

      - alert: JobIsStuck
        expr: max by (queue) (millpond_oldest_attempt_seconds) > 3600
        annotations:
          summary: "An attempt in {{ $labels.queue }} has run for over an hour; a `timeout` would end it"

      - alert: GroupIsFallingBehind
        expr: max by (topic, group) (millpond_group_lag > 10000 and deriv(millpond_group_lag[15m]) > 0)
        for: 15m
        annotations:
          summary: "{{ $labels.group }} is {{ $value }} messages behind {{ $labels.topic }}"

      - alert: GroupIsStuck
        expr: max by (topic, group) (millpond_group_stuck_attempts) > 10
        for: 5m
        annotations:
          summary: "{{ $labels.group }} keeps failing on one message of {{ $labels.topic }}; see `millpond topic show`"

      - alert: GroupKeepsOldMessages
        expr: max by (topic, group) (millpond_group_overdue) > 0
        for: 1h
        annotations:
          summary: "{{ $labels.topic }} keeps {{ $value }} messages past their time for {{ $labels.group }}; is that group still in use?"

      - alert: GroupHasMissedMessages
        expr: max by (topic, group) (delta(millpond_group_skipped[15m])) > 0
        annotations:
          summary: "Retention has taken messages of {{ $labels.topic }} that {{ $labels.group }} had not read"

      - alert: TopicHasFailed
        expr: millpond_topic_failed == 1
        annotations:
          summary: "{{ $labels.topic }} takes no messages until {{ $labels.instance }} is restarted"

      - alert: DiskIsFilling
        expr: millpond_disk_free_bytes < 1e9 or predict_linear(millpond_disk_free_bytes[1h], 4 * 3600) < 0
        for: 10m
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within four hours"

      - alert: SyncsAreSlow
        expr: histogram_quantile(0.99, rate(millpond_sync_seconds_bucket[5m])) > 0.1
        for: 10m
        annotations:
          summary: "The disk of {{ $labels.instance }} holds up every send"

      - alert: LimitIsReached
        expr: increase(millpond_refusals_total[5m]) > 0
        annotations:
          summary: "{{ $labels.instance }} has refused clients at its max_{{ $labels.limit }}"

      - alert: LoginsAreFailing
        expr: rate(millpond_failed_logins_total[5m]) > 0.5
        for: 10m
        annotations:
          summary: "Somebody keeps failing to log in to {{ $labels.instance }}; its log has the address"
