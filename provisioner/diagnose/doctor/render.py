"""The answer of doctor, for people."""

from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from provisioner.diagnose.doctor.reports import (
    CHECKS,
    Diagnosis,
    DiskReport,
    DriverReport,
    Finding,
    KeyReport,
    SidecarReport,
)
from provisioner.diagnose.terminal import BAD, FAINT, GOOD, ODD, Terminal, text, verdict_style
from provisioner.diagnose.wording import counted

_MOST_FINDINGS = 10
_MOST_OBJECTS = 10


def show_diagnosis(page: Terminal, report: Diagnosis, notes: list[str]) -> None:
    page.headline("Doctor", report.ok, report.summary, confirmed=report.confirmed)
    for sidecar in report.sidecars:
        page.heading(f"Sidecar {sidecar.container} of {sidecar.object}")
        page.pairs(_sidecar_rows(page, sidecar, report.findings), gap=1)
    for driver in report.drivers:
        page.heading(f"Driver {driver.name}")
        page.pairs(_driver_rows(page, driver))
    if report.disks:
        page.heading("Disks")
        page.pairs((_disk_row(page, disks) for disks in report.disks), gap=1)
    only_sidecar = report.sidecars[0].object if len(report.sidecars) == 1 else ""
    for check, alike in groupby(report.findings, lambda finding: finding.check):
        page.heading(CHECKS[check])
        _findings(page, list(alike), only_sidecar)
        if check == "stuck":
            page.show(text("`csi-provisioner explain -A` has the details, and the pods that wait too.", FAINT), 2)
    page.footer(notes)


def _sidecar_rows(page: Terminal, sidecar: SidecarReport, findings: list[Finding]) -> Iterator[tuple[Text, str]]:
    with_findings = {finding.check for finding in findings if sidecar.object in finding.objects}

    def mark(ok: bool, *checks: str) -> Text:
        return page.mark(verdict_style(ok=ok, confirmed=with_findings.isdisjoint(checks)))

    yield mark(sidecar.args_ok, "arguments", "version"), f"arguments: {' '.join(sidecar.args) or 'none'}"
    yield mark(sidecar.container_ok, "container"), "limits, probes and command"
    permissions = f"permissions of service account {sidecar.service_account}"
    if sidecar.permissions_ok is None:
        yield page.mark(ODD), f"{permissions} (not checked)"
    else:
        yield mark(sidecar.permissions_ok, "permissions"), permissions


def _driver_rows(page: Terminal, driver: DriverReport) -> Iterator[tuple[str, Text | str]]:
    if not driver.nodes and not driver.nodes_without_driver:
        yield "Nodes", "not known"
        return
    without = f"; not on {page.names(driver.nodes_without_driver)}" if driver.nodes_without_driver else ""
    yield "Nodes", f"on {counted(driver.nodes, 'node')}{without}"
    for key in driver.keys:
        yield "Key", Text("\n  ").join(_key_lines(page, key))
        if key.suggested_label:
            flag = f"--topology-key-map={key.key}={key.suggested_label}"
            yield "Hint", text(f"The driver's nodes agree on a standard label. To have it written, give {flag}", ODD)
    if not driver.keys:
        yield "Keys", "none registered"


def _disk_row(page: Terminal, disks: DiskReport) -> tuple[Text, str]:
    if not disks.checked:
        return page.mark(ODD), f"The driver {disks.driver} lists no disk."
    checked = f"Checked {counted(disks.checked, 'disk')} of {disks.driver}"
    if disks.without_pv:
        return page.mark(ODD), f"{checked}, and found {disks.without_pv:,} without a PV."
    return page.mark(GOOD), f"{checked}, and found a PV for each."


def _key_lines(page: Terminal, key: KeyReport) -> Iterator[Text]:
    yield text(f"{key.key} is written as {key.label}" if key.label else f"{key.key} stays as it is")
    if not key.label:
        yield text(page.names([one.value or '""' for one in key.values], 6), FAINT)
    elif proved := [one for one in key.values if one.written_as]:
        spelled = [o.value if o.written_as == [o.value] else f"{o.value} as {'|'.join(o.written_as)}" for o in proved]
        yield Text.assemble(page.mark(GOOD), " ", text(page.names(spelled, 6)))
        for selector in dict.fromkeys(one.node_selector for one in proved if one.node_selector):
            values = page.names([one.value for one in proved if one.node_selector == selector], 6)
            yield text(f"PVs in {values} also require {selector}", FAINT)
    for one in [one for one in key.values if one.objection][: None if page.wide else _MOST_FINDINGS]:
        yield Text.assemble(
            page.mark(BAD), " ", text(f"not {one.value}, because of {page.names(one.nodes_in_the_way)}")
        )


def _findings(page: Terminal, findings: list[Finding], only_sidecar: str) -> None:
    """A remedy that several findings in a row share stands once, after the last of them."""
    shown = findings if page.wide else findings[:_MOST_FINDINGS]
    rows = []
    for finding, following in zip(shown, [*shown[1:], None], strict=True):
        lines = [text(finding.message)]
        if finding.objects and finding.objects != [only_sidecar]:
            lines.insert(0, text(page.names(finding.objects, _MOST_OBJECTS), "cyan"))
        if finding.remedy and not (following and following.remedy == finding.remedy):
            lines.append(text(finding.remedy, FAINT))
        rows.append((page.mark(BAD if finding.severity == "problem" else ODD), Text("\n").join(lines)))
    page.pairs(rows, gap=1)
    if len(shown) < len(findings):
        page.show(text(f"and {len(findings) - len(shown):,} more; see -o wide", FAINT), 2)
