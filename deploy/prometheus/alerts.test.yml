# For `promtool test rules`. Each rule has a series that sets it off, and one that does not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'weir_pipeline_late{pipeline="bad"}', values: "1x8 0 1x20"}
      - {series: 'weir_pipeline_late{pipeline="good"}', values: "0x8 1 0x20"}
      - {series: 'weir_pipeline_finding{pipeline="bad",kind="fleet-too-small"}', values: "1x30"}
      - {series: 'weir_pipeline_finding{pipeline="good",kind="fleet-too-small"}', values: "_x17 1x3"}
      - {series: 'weir_pipeline_state{pipeline="bad",state="degraded"}', values: "1x30"}
      - {series: 'weir_pipeline_state{pipeline="good",state="running"}', values: "1x30"}
      - {series: 'weir_pipeline_state{pipeline="dark",state="running"}', values: "1x30"}
      - {series: 'weir_operator_events{pipeline="bad",operator="a",fate="shed"}', values: "0+5x30"}
      - {series: 'weir_operator_events{pipeline="good",operator="a",fate="shed"}', values: "9x15 7x15"}
      - {series: 'weir_operator_events{pipeline="good",operator="a",fate="taken"}', values: "0+5x30"}
      - {series: 'weir_agent_worker_restarts_total{pipeline="bad",node="gw"}', values: "0+1x30"}
      - {series: 'weir_agent_worker_restarts_total{pipeline="good",node="gw"}', values: "0x15 1x15"}
      - {series: 'weir_rollout_state{pipeline="bad",state="halted"}', values: "1x30"}
      - {series: 'weir_rollout_state{pipeline="good",state="progressing"}', values: "1x30"}
      - {series: 'weir_rollout_state{pipeline="mended",state="halted"}', values: "_x14 1x3 stale"}
      - {series: 'up{job="weir",instance="down"}', values: "0x30"}
      - {series: 'up{job="weir",instance="up"}', values: "1x30"}
      - {series: 'up{job="other",instance="down"}', values: "0x30"}
      - {series: 'weir_node_state{node="gone",site="plant",state="disconnected"}', values: "1x17 stale"}
      - {series: 'weir_node_state{node="gone",site="plant",state="lost"}', values: "_x18 1x12"}
      - {series: 'weir_node_state{node="gw",site="plant",state="ready"}', values: "1x30"}
      - {series: 'weir_service_failing{service="planner"}', values: "1x30"}
      - {series: 'weir_service_failing{service="tuner"}', values: "0x30"}
      - {series: 'weir_control_loop_seconds_count{instance="stalled"}', values: "9x30"}
      - {series: 'weir_control_loop_seconds_count{instance="busy"}', values: "0+4x30"}
      - {series: 'weir_control_loop_seconds_count{instance="standby"}', values: "9x30"}
      - {series: 'weir_analyzer_leading{job="weir",instance="stalled"}', values: "1x30"}
      - {series: 'weir_analyzer_leading{job="weir",instance="standby"}', values: "0x30"}
      - {series: 'weir_migrations_total{result="failed"}', values: "0+1x30"}
      - {series: 'weir_migrations_total{result="done"}', values: "0+1x30"}
      - {series: 'weir_decisions_total{trigger="regression",outcome="done"}', values: "0x15 1x15"}
      - {series: 'weir_decisions_total{trigger="late",outcome="done"}', values: "0+1x30"}
      - {series: 'weir_certificate_expiry_timestamp_seconds{instance="soon"}', values: "86400x30"}
      - {series: 'weir_certificate_expiry_timestamp_seconds{instance="later"}', values: "864000x30"}
      - {series: 'weir_node_certificate_expiry_timestamp_seconds{node="gone"}', values: "518400x30"}
      - {series: 'weir_node_certificate_expiry_timestamp_seconds{node="gw"}', values: "864000x30"}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="WeirPipelineLate",alertstate="firing",severity="warning",pipeline="bad"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirPipelineStuck",alertstate="firing",severity="critical",pipeline="bad",kind="fleet-too-small"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirPipelineDegraded",alertstate="firing",severity="critical",pipeline="bad",state="degraded"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirPipelineNotMeasured",alertstate="firing",severity="warning",pipeline="dark",state="running"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirEventsDropped",alertstate="firing",severity="warning",pipeline="bad",fate="shed"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirWorkerRestarting",alertstate="firing",severity="warning",pipeline="bad",node="gw"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirRolloutHalted",alertstate="firing",severity="warning",pipeline="bad",state="halted"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirProgramDown",alertstate="firing",severity="critical",job="weir",instance="down"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirNodeAway",alertstate="firing",severity="warning",node="gone",site="plant"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirServiceFailing",alertstate="firing",severity="warning",service="planner"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirControlLoopStalled",alertstate="firing",severity="critical",instance="stalled"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirMovesFailing",alertstate="firing",severity="warning",result="failed"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirMoveUndone",alertstate="firing",severity="info",trigger="regression",outcome="done"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirCertificateExpiring",alertstate="firing",severity="warning",instance="soon"}'}
          - {value: 1, labels: 'ALERTS{alertname="WeirNodeCertificateExpiring",alertstate="firing",severity="warning",node="gone"}'}
  - name: an operator that rejects most of its records, for a reason that changes
    interval: 1m
    input_series:
      - {series: 'weir_pipeline_rejecting{instance="a",pipeline="shop@lyon",operator="hot"}', values: "1x19 stale"}
      - {series: 'weir_pipeline_rejected_share{instance="a",pipeline="shop@lyon",operator="hot"}', values: "1x19 stale"}
      - {series: 'weir_pipeline_rejection_reason{instance="a",pipeline="shop@lyon",operator="hot",reason="no key t"}', values: "1 stale"}
      - {series: 'weir_pipeline_rejection_reason{instance="a",pipeline="shop@lyon",operator="hot",reason="t is text"}', values: "_ 1x18 stale"}
      - {series: 'weir_pipeline_rejection_reason{instance="a",pipeline="shop@lyon",operator="cold",reason="another"}', values: "1x30"}
    alert_rule_test:
      - {alertname: WeirMostRecordsRejected, eval_time: 1m, exp_alerts: []}
      - alertname: WeirMostRecordsRejected
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pipeline: shop@lyon, operator: hot}
            exp_annotations:
              summary: "hot in shop@lyon rejects most of its records; run `weir tail shop@lyon --rejected`"
              reason: t is text
      - {alertname: WeirRecordsRejected, eval_time: 18m, exp_alerts: []}
      - {alertname: WeirMostRecordsRejected, eval_time: 20m, exp_alerts: []}
  - name: lesser rejections that last, that are mended, and that are severe in short spells
    interval: 1m
    input_series:
      - {series: 'weir_pipeline_rejecting{instance="a",pipeline="lasting",operator="hot"}', values: "0x30"}
      - {series: 'weir_pipeline_rejected_share{instance="a",pipeline="lasting",operator="hot"}', values: "0.125x7 0 0.0625x20"}
      - {series: 'weir_pipeline_rejection_reason{instance="a",pipeline="lasting",operator="hot",reason="no key t"}', values: "1x9 stale"}
      - {series: 'weir_pipeline_rejection_reason{instance="a",pipeline="lasting",operator="hot",reason="t is text"}', values: "_x10 1x20"}
      - {series: 'weir_pipeline_rejecting{instance="a",pipeline="mended",operator="hot"}', values: "0x9 stale"}
      - {series: 'weir_pipeline_rejected_share{instance="a",pipeline="mended",operator="hot"}', values: "0.125x9 stale"}
      - {series: 'weir_pipeline_rejecting{instance="a",pipeline="spells",operator="hot"}', values: "0 1 1 0 1 1 0 1 1 0 1 1 0 1 1 0 1 1"}
      - {series: 'weir_pipeline_rejected_share{instance="a",pipeline="spells",operator="hot"}', values: "0.5x17"}
    alert_rule_test:
      - {alertname: WeirRecordsRejected, eval_time: 14m, exp_alerts: []}
      - {alertname: WeirMostRecordsRejected, eval_time: 17m, exp_alerts: []}
      - alertname: WeirRecordsRejected
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pipeline: lasting, operator: hot}
            exp_annotations:
              summary: "hot in lasting keeps rejecting records; run `weir tail lasting --rejected`"
              reason: t is text
          - exp_labels: {severity: warning, instance: a, pipeline: spells, operator: hot}
            exp_annotations:
              summary: "hot in spells keeps rejecting records; run `weir tail spells --rejected`"
              reason: ""
  - name: a fleet whose analyzers lose their store for a while, and one where the lead changes hands
    interval: 1m
    input_series:
      - {series: 'weir_analyzer_leading{job="cut-off",instance="a"}', values: "1x4 0x10"}
      - {series: 'weir_analyzer_leading{job="cut-off",instance="b"}', values: "0x9 1x5"}
      - {series: 'weir_analyzer_leading{job="handed-over",instance="c"}', values: "1x4 stale"}
      - {series: 'weir_analyzer_leading{job="handed-over",instance="d"}', values: "0x5 1x9"}
    alert_rule_test:
      - {alertname: WeirNoAnalyzerLeads, eval_time: 5m, exp_alerts: []}
      - alertname: WeirNoAnalyzerLeads
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: cut-off}
            exp_annotations:
              summary: "No analyzer leads, so nothing is decided; check PostgreSQL, and run `weir status`"
      - {alertname: WeirNoAnalyzerLeads, eval_time: 10m, exp_alerts: []}
