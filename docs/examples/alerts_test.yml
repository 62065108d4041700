# For `promtool test rules`: a node on which all is well, and one on which nothing is.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kiln",instance="well"}', values: 1+0x60}
      - {series: 'up{job="kiln",instance="ill"}', values: 0+0x60}
      - {series: 'kiln_fleet_nodes{instance="well",state="down"}', values: 0+0x40 1+0x19}
      - {series: 'kiln_api_calls_total{instance="well",status="200"}', values: 0+1000x60}
      - {series: 'kiln_api_calls_total{instance="well",status="500"}', values: 0+1x60}
      - {series: 'kiln_api_calls_total{instance="ill",status="200"}', values: 0+10x60}
      - {series: 'kiln_api_calls_total{instance="ill",status="500"}', values: 0+1x60}
      - {series: 'kiln_refusals_total{instance="well"}', values: 5+0x60}
      - {series: 'kiln_refusals_total{instance="ill"}', values: 0+1x60}
      - {series: 'kiln_disk_bytes{instance="well",figure="total"}', values: 100+0x60}
      - {series: 'kiln_disk_bytes{instance="well",figure="used"}', values: 50+0x60}
      - {series: 'kiln_disk_bytes{instance="ill",figure="total"}', values: 100+0x60}
      - {series: 'kiln_disk_bytes{instance="ill",figure="used"}', values: 90+0x60}
      - {series: 'kiln_events_total{instance="well",type="sandbox.failed"}', values: 9+0x60}
      - {series: 'kiln_events_total{instance="ill",type="sandbox.failed"}', values: 0+1x60}
      - {series: 'kiln_unstored_sandboxes{instance="well"}', values: 1+0x20 0 1+0x20 0 1+0x20}
      - {series: 'kiln_unstored_sandboxes{instance="ill"}', values: 1+0x60}
      - {series: 'kiln_create_seconds_bucket{instance="well",started_from="pool",le="0.064"}', values: 0+9x60}
      - {series: 'kiln_create_seconds_bucket{instance="well",started_from="pool",le="+Inf"}', values: 0+9x60}
      - {series: 'kiln_create_seconds_bucket{instance="ill",started_from="pool",le="0.512"}', values: 0+9x60}
      - {series: 'kiln_create_seconds_bucket{instance="ill",started_from="pool",le="+Inf"}', values: 0+9x60}
      - {series: 'kiln_node_info{instance="well",vmm="firecracker"}', values: 1+0x60}
      - {series: 'kiln_node_info{instance="ill",vmm="qemu"}', values: 1+0x60}
      - {series: 'kiln_array_members{instance="well",array="md0",figure="wanted"}', values: 2+0x60}
      - {series: 'kiln_array_members{instance="well",array="md0",figure="working"}', values: 2+0x60}
      - {series: 'kiln_array_members{instance="ill",array="md0",figure="wanted"}', values: 2+0x60}
      - {series: 'kiln_array_members{instance="ill",array="md0",figure="working"}', values: 1+0x60}
      - {series: 'kiln_drive_used_percent{instance="well",drive="nvme0"}', values: 89+0x60}
      - {series: 'kiln_drive_media_errors_total{instance="well",drive="nvme0"}', values: 3+0x60}
      - {series: 'kiln_drive_used_percent{instance="ill",drive="nvme0"}', values: 90+0x60}
      - {series: 'kiln_drive_critical{instance="ill",drive="nvme1"}', values: 1+0x60}
      - {series: 'kiln_drive_media_errors_total{instance="ill",drive="nvme2"}', values: 0+1x60}
      - {series: 'kiln_memory_errors_total{instance="well",kind="corrected"}', values: 0+1x60}
      - {series: 'kiln_memory_errors_total{instance="ill",kind="corrected"}', values: 0+9x60}
      - {series: 'kiln_memory_errors_total{instance="ill",kind="uncorrected"}', values: 1+0x60}
      - {series: 'kiln_last_panic_timestamp_seconds{instance="well"}', values: -90000+0x60}
      - {series: 'kiln_last_panic_timestamp_seconds{instance="ill"}', values: 0+0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{instance="ill"}', value: 15}]
      - expr: count(ALERTS{alertstate="firing",alertname="KilnFleetLacksNodes"})
        eval_time: 55m
        exp_samples: [{labels: '{}', value: 1}]
