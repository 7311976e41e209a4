"""`csi-provisioner plan`: whether manifests would be accepted, and where their pods and volumes would go."""

import argparse
import asyncio
import os

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.diagnose.plan.admission import COMPARED, to_be_applied
from provisioner.diagnose.plan.immutable import patch_for
from provisioner.diagnose.plan.planning import plan
from provisioner.diagnose.plan.quotas import LIMITING_KINDS
from provisioner.diagnose.plan.render import show_plan
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest
from provisioner.diagnose.state.kinds import Wanted
from provisioner.errors import UsageError

MAX_DRY_RUNS = 2000


def build_parser() -> Parser:
    parser = common.parser_for(
        "plan",
        "-f FILE...",
        "Say whether manifests would be accepted, and where their pods and volumes would go. Changes nothing.",
    )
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
    manifests = to_be_applied(state)
    if state.live:
        manifests = _with_answers(args, state, manifests)
    report = plan(common.cluster_with_sidecars(state, args), manifests, fail_on_warning=args.fail_on == "warning")
    return common.answer(args, report, state.notes, show_plan)


def _read_state(args: argparse.Namespace) -> ClusterState:
    """Files without a Node are laid over the current cluster, if there is one."""
    contents = common.read_files(args, COMPARED)
    is_named = bool(args.kubeconfig or args.context)
    has_kubeconfig = bool(os.environ.get("KUBECONFIG")) or os.path.exists(os.path.expanduser("~/.kube/config"))
    is_implied = not is_named and has_kubeconfig and not (contents and contents.has("Node"))
    jobs = ["Job"] if contents and contents.has("Job") else []
    wanted = map(Wanted, (*common.FOR_PLACEMENT, *common.FOR_SIDECARS, *LIMITING_KINDS, *jobs))
    state = common.state_from(args, wanted, contents, live=is_named or is_implied)
    if is_implied:
        from provisioner.cli.cluster import config_from

        state.note(f"The files hold no Node, so they are laid over the current cluster, {config_from(args).server}.")
    return state


def _with_answers(args: argparse.Namespace, state: ClusterState, manifests: list[Manifest]) -> list[Manifest]:
    # The HTTP client is slow to import, and files do not need it.
    from provisioner.cli.cluster import config_from
    from provisioner.diagnose.state.dry_run import ask_server

    if len(manifests) > MAX_DRY_RUNS:
        raise UsageError(
            f"The files hold {len(manifests):,} objects; against a cluster, the limit is {MAX_DRY_RUNS:,}. "
            "Plan fewer at a time."
        )
    with common.progress("Asking the API server about the manifests"):
        return asyncio.run(ask_server(config_from(args), manifests, state.namespace, COMPARED, patch_for))
