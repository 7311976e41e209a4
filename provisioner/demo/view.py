"""How the demo looks. Names go in as `Text`, never as markup."""

import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from provisioner.csi import csi_pb2 as csi
from provisioner.demo.stage import ZONES, Stage
from provisioner.devcluster import objects
from provisioner.devcluster.objects import Object
from provisioner.devcluster.tap import Creation

WIDTH = 100
_COLOURS = dict(zip(ZONES, ("cyan", "magenta", "yellow"), strict=True))


class View:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.console.width = min(self.console.width, WIDTH)
        self._chapter = 0

    def chapter(self, title: str, introduction: str) -> None:
        self._chapter += 1
        self.console.print()
        self.console.rule(Text(f"{self._chapter}. {title}", "bold"), align="left", style="dim")
        self.say(introduction)

    def say(self, text: str) -> None:
        self.show(_coloured(text))

    def show(self, picture: RenderableType) -> None:
        self.console.print(Padding(picture, (1, 0, 0, 2), expand=False))

    def done(self, text: str) -> None:
        self.console.print(Text.assemble(("  ✓ ", "green"), _coloured(text)))

    def command(self, line: str) -> None:
        """Never wrapped, so that it can be copied."""
        self.console.print(Text.assemble(("  $ ", "dim"), (line, "bold")), soft_wrap=True)

    def output(self, text: str) -> None:
        """A command's output. It has wrapped its own sentences, and the commands in it must stay whole."""
        self.console.print()
        self.console.print(Text.from_ansi(textwrap.indent(text.rstrip(), "  ")), soft_wrap=True)


def _coloured(text: str) -> Text:
    result = Text(text)
    for zone, colour in _COLOURS.items():
        result.highlight_words([zone], colour)
    return result


def _alternatives(terms: Iterable[dict[str, list[str]]]) -> str:
    return " or ".join(", ".join(f"{key} = {'|'.join(values)}" for key, values in term.items()) for term in terms)


def _zones(topologies: Iterable[csi.Topology], key: str) -> list[str]:
    return [topology.segments[key] for topology in topologies]


def journey(claim: Object, pv: Object, creation: Creation, zone_key: str) -> RenderableType:
    """One claim's way from the scheduler's choice to its PV."""
    request, volume = creation
    first, *others = _zones(request.accessibility_requirements.preferred, zone_key)
    reported = [{key: [value] for key, value in each.segments.items()} for each in volume.accessible_topology]
    steps = {
        "node": f"the scheduler chose {claim['metadata']['annotations'][objects.SELECTED_NODE]}",
        "request": f"{request.capacity_range.required_bytes >> 30} GiB in {first}, or else {', '.join(others)}",
        "volume": volume.volume_id,
        "driver says": _alternatives(reported),
        "PV says": _alternatives(objects.affinity(pv)),
    }
    grid = Table.grid(padding=(0, 2))
    for number, (step, outcome) in enumerate(steps.items(), 1):
        last = number == len(steps)
        line = _coloured(outcome)
        line.stylize("bold" if last else "")
        grid.add_row(Text(f"{'└' if last else '├'} {step}", "dim"), line)
    return Group(Text(claim["metadata"]["name"], "bold"), grid)


def picture(stage: Stage) -> RenderableType:
    """The zones side by side, each with its nodes, their pods, and the disks that the driver lists there."""
    api, disks = stage.cluster.api, stage.tap.disks()
    pods = api.list("Pod")
    claims = {pv["spec"]["csi"]["volumeHandle"]: _owner_of(pv) for pv in api.list("PersistentVolume")}
    panels = []
    height = 0
    for zone, colour in _COLOURS.items():
        nodes = [node["metadata"]["name"] for node in api.list("Node", labels=f"{objects.ZONE}={zone}")]
        here = [disk.volume_id for disk in disks if zone in _zones(disk.accessible_topology, stage.driver.zone_key)]
        lines = [_node_line(node, pods) for node in nodes] + [Text()] + _disk_lines(here, claims, colour)
        height = max(height, len(lines) + 2)
        panels.append(Panel(Group(*lines), box.ROUNDED, title=Text(zone, colour), border_style=colour, padding=(0, 0)))
    grid = Table.grid(padding=(0, 0))
    for panel in panels:
        panel.height = height
        grid.add_column(width=26)
    grid.add_row(*panels)
    return grid


def _owner_of(pv: Object) -> str:
    name = str(pv["spec"]["claimRef"]["name"])
    return f"{name}, kept" if pv["status"]["phase"] == "Released" else name


def _node_line(node: str, pods: Sequence[Object]) -> Text:
    names = [pod["metadata"]["name"] for pod in pods if pod["spec"].get("nodeName") == node]
    return Text.assemble((f" ▢ {node} ", "" if names else "dim"), (" ".join(names), "bold green"))


def _disk_lines(disks: Sequence[str], claims: dict[str, str], colour: str) -> list[Text]:
    lines = []
    for disk in disks:
        owner = Text(f"   {claims[disk]}", "bold") if disk in claims else Text("   no claim, no PV", "bold red")
        lines += [Text.assemble((" ● ", colour), disk), owner]
    return lines or [Text("   no disks", "dim")]
