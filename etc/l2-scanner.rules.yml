# Prometheus alerts for the metrics that l2-scanner-textfile.timer writes. Name it in rule_files.
groups:
  - name: l2-scanner
    rules:
      - alert: L2AgentDown
        expr: l2_scanner_up == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Neutron's agent on {{ $labels.instance }} is stopped, or does not answer."

      - alert: L2HostNotSound
        # A server that is away would fire it on every host, so that has an alert of its own.
        expr: l2_scanner_sound == 0 unless (l2_scanner_server_answers == 0 and l2_scanner_differences == 0)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Ports on {{ $labels.host }} may be broken or open. Run l2-scanner status there."

      - alert: L2ServerAway
        expr: count(l2_scanner_server_answers == 0) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} agents get no answer from RabbitMQ or Neutron's server."

      - alert: L2RepairsKeepComing
        expr: sum without (kind) (increase(l2_scanner_repairs_total[1h])) > 10
        labels:
          severity: warning
        annotations:
          summary: "Something on {{ $labels.host }} keeps undoing Neutron's work."

      - alert: L2RepairLeftOff
        expr: l2_scanner_repair_enabled == 0
        for: 2d
        labels:
          severity: warning
        annotations:
          summary: "Repair has been off on {{ $labels.host }} for two days."

      - alert: L2StatusStale
        expr: time() - node_textfile_mtime_seconds{file=~".*l2_scanner.prom"} > 300
        labels:
          severity: warning
        annotations:
          summary: "The timer on {{ $labels.instance }} no longer writes the agent's status."
