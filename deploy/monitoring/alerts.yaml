# Without the Prometheus Operator, save what is under `spec` as a rule file.
# Each runbook_url is relative to the repository. Put the address of your copy in front.
#
# increase() misses what a process counted before its first scrape, which is when it recovers the journal. So each alert
# on a counter also looks for a count in a new pod, and for one in a container that has restarted.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: csi-provisioner
spec:
  groups:
    - name: csi-provisioner
      rules:
        - alert: CSIProvisionerDown
          expr: |
            max by (driver) (max_over_time(up{job="csi-provisioner"}[6h]))
              unless max by (driver) (up{job="csi-provisioner"}) == 1
            or absent_over_time(up{job="csi-provisioner"}[6h])
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No sidecar of {{ or $labels.driver "any driver" }} answers, so volumes may be neither made nor deleted.
            runbook_url: docs/monitoring.md#csiprovisionerdown

        - alert: CSIProvisionerNoLeader
          expr: |
            max by (driver) (leader_election_master_status{job="csi-provisioner"}) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No sidecar of {{ $labels.driver }} holds the Lease.
            runbook_url: docs/monitoring.md#csiprovisionernoleader

        - alert: CSIProvisionerDriverDisconnected
          expr: |
            max by (driver, pod) (csi_provisioner_driver_connected{job="csi-provisioner"}) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The sidecar in {{ $labels.pod }} cannot reach the driver {{ $labels.driver }}.
            runbook_url: docs/monitoring.md#csiprovisionerdriverdisconnected

        - alert: CSIProvisionerClaimsStuck
          expr: |
            max by (driver, reason) (csi_provisioner_claims_waiting_oldest_age_seconds{job="csi-provisioner"}) > 600
          labels: {severity: warning}
          annotations:
            summary: A claim of {{ $labels.driver }} has waited for over 10 minutes ({{ $labels.reason }}).
            runbook_url: docs/monitoring.md#csiprovisionerclaimsstuck

        - alert: CSIProvisionerVolumesNotDeleted
          expr: |
            max by (driver, reason) (csi_provisioner_volumes_waiting_oldest_age_seconds{job="csi-provisioner"}) > 1800
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A Released PV of {{ $labels.driver }} has waited for over 30 minutes ({{ $labels.reason }}).
            runbook_url: docs/monitoring.md#csiprovisionervolumesnotdeleted

        - alert: CSIProvisionerCallsUnprotected
          expr: |
            sum by (driver) (
              increase(csi_provisioner_journal_unprotected_calls_total{job="csi-provisioner"}[30m]) > 0
              or max_over_time(csi_provisioner_journal_unprotected_calls_total{job="csi-provisioner"}[30m]) > 0
                unless max_over_time(csi_provisioner_journal_unprotected_calls_total{job="csi-provisioner"}[30m] offset 30m)
              or csi_provisioner_journal_unprotected_calls_total{job="csi-provisioner"} > 0
                and changes(process_start_time_seconds{job="csi-provisioner"}[30m]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: CreateVolume calls of {{ $labels.driver }} were sent without a stored journal entry.
            runbook_url: docs/monitoring.md#csiprovisionercallsunprotected

        - alert: CSIProvisionerJournalEntryStuck
          expr: |
            max by (driver) (csi_provisioner_journal_oldest_entry_age_seconds{job="csi-provisioner"}) > 7200
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A CreateVolume call of {{ $labels.driver }} has had no outcome for over two hours.
            runbook_url: docs/monitoring.md#csiprovisionerjournalentrystuck

        - alert: CSIProvisionerJournalUnreadable
          expr: |
            max by (driver) (csi_provisioner_journal_entries{job="csi-provisioner", state="unreadable"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The journal of {{ $labels.driver }} has entries that this release cannot read.
            runbook_url: docs/monitoring.md#csiprovisionerjournalunreadable

        - alert: CSIProvisionerDiskAbandoned
          expr: |
            sum by (driver) (
              increase(csi_provisioner_journal_abandoned_total{job="csi-provisioner"}[6h]) > 0
              or max_over_time(csi_provisioner_journal_abandoned_total{job="csi-provisioner"}[6h]) > 0
                unless max_over_time(csi_provisioner_journal_abandoned_total{job="csi-provisioner"}[6h] offset 6h)
              or csi_provisioner_journal_abandoned_total{job="csi-provisioner"} > 0
                and changes(process_start_time_seconds{job="csi-provisioner"}[6h]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: A disk of {{ $labels.driver }} may exist without a PV.
            runbook_url: docs/monitoring.md#csiprovisionerdiskabandoned

        - alert: CSIProvisionerCapacityMissing
          expr: |
            max by (driver) (
              csistoragecapacities_desired_goal{job="csi-provisioner"}
              - csistoragecapacities_desired_current{job="csi-provisioner"}
            ) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: CSIStorageCapacity objects of {{ $labels.driver }} are missing, so pods avoid those nodes.
            runbook_url: docs/monitoring.md#csiprovisionercapacitymissing

        - alert: CSIProvisionerVolumesUntranslated
          expr: |
            sum by (driver) (
              increase(csi_provisioner_volumes_untranslated_total{job="csi-provisioner"}[6h]) > 0
              or max_over_time(csi_provisioner_volumes_untranslated_total{job="csi-provisioner"}[6h]) > 0
                unless max_over_time(csi_provisioner_volumes_untranslated_total{job="csi-provisioner"}[6h] offset 6h)
              or csi_provisioner_volumes_untranslated_total{job="csi-provisioner"} > 0
                and changes(process_start_time_seconds{job="csi-provisioner"}[6h]) > 0
            )
          labels: {severity: info}
          annotations:
            summary: New PVs of {{ $labels.driver }} kept the driver's topology keys.
            runbook_url: docs/monitoring.md#csiprovisionervolumesuntranslated
