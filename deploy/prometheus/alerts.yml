# WeirProgramDown expects the names of Weir's jobs to start with `weir`. WeirNoAnalyzerLeads expects the analyzers
# of a fleet to share a job. The other rules fit any job.
groups:
  - name: weir-pipelines
    rules:
      - alert: WeirPipelineLate
        # A pipeline that is late in most intervals may still be on time in a few.
        expr: avg_over_time(weir_pipeline_late[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is late in most intervals; run `weir explain {{ $labels.pipeline }}`"
      - alert: WeirPipelineStuck
        expr: weir_pipeline_finding == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} stays late, and Weir has no remedy left: {{ $labels.kind }}"
      - alert: WeirPipelineDegraded
        expr: weir_pipeline_state{state="degraded"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} is degraded; run `weir status {{ $labels.pipeline }}`"
      - alert: WeirMostRecordsRejected
        expr: weir_pipeline_rejecting == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.operator }} in {{ $labels.pipeline }} rejects most of its records; run `weir tail {{ $labels.pipeline }} --rejected`"
          # It is looked up here, since as a label it would restart `for` whenever it changed.
          reason: &commonest-reason >-
            {{ with printf "weir_pipeline_rejection_reason{instance=%q,pipeline=%q,operator=%q}"
            $labels.instance $labels.pipeline $labels.operator | query }}{{ . | first | label "reason" }}{{ end }}
      - alert: WeirRecordsRejected
        # It also covers an operator that is severe only in spells too short for the rule above.
        expr: weir_pipeline_rejected_share unless min_over_time(weir_pipeline_rejecting[3m]) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.operator }} in {{ $labels.pipeline }} keeps rejecting records; run `weir tail {{ $labels.pipeline }} --rejected`"
          reason: *commonest-reason
      - alert: WeirPipelineNotMeasured
        expr: weir_pipeline_state{state="running"} unless on (instance, pipeline) weir_pipeline_late
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} runs without measurements, so nothing is decided for it"
      - alert: WeirEventsDropped
        expr: sum by (pipeline, fate) (delta(weir_operator_events{fate=~"shed|lost"}[10m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has {{ $labels.fate }} events"
      - alert: WeirWorkerRestarting
        expr: increase(weir_agent_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.pipeline }} on {{ $labels.node }} keeps dying; run `weir logs {{ $labels.pipeline }}`"
      - alert: WeirRolloutHalted
        expr: weir_rollout_state{state="halted"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.pipeline }} has halted; run `weir status {{ $labels.pipeline }}`"
  - name: weir-control
    rules:
      - alert: WeirProgramDown
        expr: up{job=~"weir.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
      - alert: WeirNoAnalyzerLeads
        # If no analyzer can be scraped, WeirProgramDown fires instead.
        expr: max by (job) (weir_analyzer_leading) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No analyzer leads, so nothing is decided; check PostgreSQL, and run `weir status`"
      - alert: WeirNodeAway
        expr: max by (node, site) (weir_node_state{state=~"disconnected|lost"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} at {{ $labels.site }} is not attached to the analyzer"
      - alert: WeirServiceFailing
        expr: weir_service_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The analyzer has trouble with the {{ $labels.service }}; run `weir status`"
      - alert: WeirControlLoopStalled
        # An analyzer that has lost the lead keeps its count.
        expr: increase(weir_control_loop_seconds_count[10m]) == 0 unless on (instance) weir_analyzer_leading == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The control loop has finished no interval for ten minutes"
      - alert: WeirMovesFailing
        expr: increase(weir_migrations_total{result="failed"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Moves keep failing; run `weir decisions --only moves`"
      - alert: WeirMoveUndone
        expr: increase(weir_decisions_total{trigger="regression",outcome="done"}[30m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A move made things worse and was undone; run `weir decisions --only moves`"
      - alert: WeirCertificateExpiring
        # At the default --certificate-lifetime, an enrolled node renews with at least 10 days left.
        expr: weir_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within a week"
      - alert: WeirNodeCertificateExpiring
        # From the analyzer, so it covers gateways that are offline or are not scraped.
        expr: weir_node_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.node }} expires within a week; run `weir node list`"
