# For `promtool test rules`. Each alert fires for its own host, and none for the sound one.
rule_files: [../../etc/l2-scanner.rules.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'l2_scanner_up{instance="good"}', values: 1x3000}
      - {series: 'l2_scanner_up{instance="restarts"}', values: 1x8 0 0 1x10}
      - {series: 'l2_scanner_up{instance="stopped"}', values: 0x20}
      - {series: 'l2_scanner_sound{host="good"}', values: 1x20}
      - {series: 'l2_scanner_sound{host="broken"}', values: 0x20}
      - {series: 'l2_scanner_sound{host="alone"}', values: 0x20}
      - {series: 'l2_scanner_server_answers{host="good"}', values: 1x20}
      - {series: 'l2_scanner_server_answers{host="broken"}', values: 0x20}
      - {series: 'l2_scanner_server_answers{host="alone"}', values: 0x20}
      - {series: 'l2_scanner_differences{host="broken"}', values: 1x20}
      - {series: 'l2_scanner_differences{host="alone"}', values: 0x20}
      - {series: 'l2_scanner_repairs_total{host="good",kind="links"}', values: 0x5 3x15}
      - {series: 'l2_scanner_repairs_total{host="busy",kind="links"}', values: 0+2x20}
      - {series: 'l2_scanner_repair_enabled{host="good"}', values: 0x1440 1x1560}
      - {series: 'l2_scanner_repair_enabled{host="off"}', values: 0x3000}
      - {series: 'node_textfile_mtime_seconds{instance="good",file="l2_scanner.prom"}', values: 0+60x20}
      - {series: 'node_textfile_mtime_seconds{instance="old",file="/x/l2_scanner.prom"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, host, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="L2AgentDown",instance="stopped"}', value: 1}
          - {labels: '{alertname="L2HostNotSound",host="broken"}', value: 1}
          - {labels: '{alertname="L2ServerAway"}', value: 1}
          - {labels: '{alertname="L2RepairsKeepComing",host="busy"}', value: 1}
          - {labels: '{alertname="L2StatusStale",instance="old"}', value: 1}
      - expr: count by (alertname, host) (ALERTS{alertstate="firing"})
        eval_time: 49h
        exp_samples:
          - {labels: '{alertname="L2RepairLeftOff",host="off"}', value: 1}
