"""`csi-provisioner plan`: where manifests' pods and volumes would go, before they are applied."""

import argparse
import os

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.diagnose.plan.planning import plan
from provisioner.diagnose.plan.render import show_plan
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import Wanted
from provisioner.errors import UsageError


def build_parser() -> Parser:
    parser = common.parser_for("plan", "-f FILE...", "Say where manifests' pods and volumes would go. Changes nothing.")
    parser.add_argument("more", nargs="*", metavar="FILE", help="More files, as the shell gives them for -f *.yaml.")
    parser.add_argument(
        "--fail-on",
        choices=("problem", "warning"),
        default="problem",
        help="With `warning`, the exit status is 1 also for a warning, and for a kind that is not judged.",
    )
    parser.add_example("Say where a StatefulSet would go in the current cluster.", "-f postgres.yaml -n shop")
    parser.add_example(
        "Check a folder of manifests against a dump, as in CI.", "-f dump.json -f manifests/ --fail-on=warning"
    )
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    args.filename += args.more
    if not args.filename:
        raise UsageError("Give the manifests to plan with -f FILE, -f FOLDER or -f - for standard input.")
    state = _read_state(args)
    if "Node" in state.unread and not state.nodes:
        raise UsageError("No permission to list nodes, so nothing can be placed. Grant it, or give the nodes with -f.")
    report = plan(common.cluster_with_sidecars(state, args), fail_on_warning=args.fail_on == "warning")
    return common.answer(args, report, state.notes, show_plan)


def _read_state(args: argparse.Namespace) -> ClusterState:
    """Files without a Node are laid over the current cluster, if there is one."""
    contents = common.read_files(args)
    is_named = bool(args.kubeconfig or args.context)
    has_kubeconfig = bool(os.environ.get("KUBECONFIG")) or os.path.exists(os.path.expanduser("~/.kube/config"))
    is_implied = not is_named and has_kubeconfig and not (contents and contents.has("Node"))
    wanted = map(Wanted, (*common.FOR_PLACEMENT, *common.FOR_SIDECARS))
    state = common.state_from(args, wanted, contents, live=is_named or is_implied)
    if is_implied:
        from provisioner.cli.cluster import config_from

        state.note(f"The files hold no Node, so they are laid over the current cluster, {config_from(args).server}.")
    return state
