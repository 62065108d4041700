# Example alerts for Prometheus. alerts_test.yml has their tests.
groups:
  - name: kiln
    rules:
      - alert: KilnNodeDown
        expr: up{job="kiln"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The node does not answer. Its sandboxes run on, but nothing reaches them.

      - alert: KilnFleetLacksNodes
        expr: max(kiln_fleet_nodes{state="down"}) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A node is down. Bring it back, or run `kiln cluster remove`.

      - alert: KilnCallsFail
        expr: >
          sum by (instance) (rate(kiln_api_calls_total{status="500"}[10m]))
          / sum by (instance) (rate(kiln_api_calls_total[10m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 1% of calls fail by the node's own fault. Its log has them under "a request failed".

      - alert: KilnRefusesWork
        expr: increase(kiln_refusals_total[10m]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The node keeps refusing for lack of room. See `kiln status`.

      - alert: KilnDiskFills
        expr: kiln_disk_bytes{figure="used"} / ignoring (figure) kiln_disk_bytes{figure="total"} > 0.85
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The data disk is over 85% full. When it fills, pauses are refused.

      - alert: KilnSandboxesFail
        expr: increase(kiln_events_total{type="sandbox.failed"}[15m]) > 3
        labels: {severity: ticket}
        annotations:
          summary: VMs are dying. `kiln ls --state failed` lists them, and `kiln inspect` says why.

      - alert: KilnStoreLags
        expr: kiln_unstored_sandboxes > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Snapshots are waiting for the store, and would be lost with this host.

      - alert: KilnStartsAreSlow
        expr: >
          histogram_quantile(0.9, sum by (instance, le) (rate(kiln_create_seconds_bucket{started_from!="boot"}[10m]))) > 0.25
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A tenth of the creates take over 250 ms. kiln_create_phase_seconds says where.

      - alert: KilnRunsOnTheEmulator
        expr: kiln_node_info{vmm!="firecracker"}
        labels: {severity: page}
        annotations:
          summary: The node has fallen back to the emulator, which is no security boundary.

  # A host has these metrics only if it has such parts.
  - name: hardware
    rules:
      - alert: KilnArrayLacksADisk
        expr: kiln_array_members{figure="working"} < ignoring (figure) kiln_array_members{figure="wanted"}
        labels: {severity: page}
        annotations:
          summary: A disk of a mirror or a stripe has failed, or is being rebuilt. `kiln status` names it.

      - alert: KilnDriveFails
        expr: kiln_drive_critical > 0 or kiln_drive_used_percent >= 90 or increase(kiln_drive_media_errors_total[1d]) > 0
        labels: {severity: ticket}
        annotations:
          summary: An NVMe drive is worn out, has lost data, or warns of its own state. Replace it.

      - alert: KilnMemoryFails
        expr: kiln_memory_errors_total{kind="uncorrected"} > 0 or increase(kiln_memory_errors_total[1d]) >= 100
        labels: {severity: page}
        annotations:
          summary: The host's memory has errors. Drain it, and replace the module that its journal names.

      - alert: KilnHostPanicked
        expr: time() - kiln_last_panic_timestamp_seconds < 86400
        labels: {severity: ticket}
        annotations:
          summary: The host's kernel has crashed within the last day. `kiln status --json` has its last lines.
