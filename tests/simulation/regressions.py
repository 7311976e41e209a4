"""Ways to take a fix or a safeguard out of the sidecar. The simulation must notice each, or it proves nothing."""

from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Volume
from provisioner.kube.fairness import FairLine, Priority
from provisioner.sidecar import wiring
from provisioner.sidecar.claims import reclaim
from provisioner.sidecar.claims.recovery import Recovery
from provisioner.sidecar.deletion import VolumeController
from provisioner.sidecar.evidence import Evidence
from provisioner.sidecar.journal import entry, journal
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.page import Page
from provisioner.sidecar.journal.records import Records
from provisioner.sidecar.journal.writer import PageWriter
from tests.simulation import faults


class Regression(NamedTuple):
    """`take_out` returns a context manager. `plot` names one that notices, with a violation of this `kind`."""

    take_out: Callable
    plot: str
    kind: str


REGRESSIONS = {}


def regression(plot, kind):
    def register(take_out):
        REGRESSIONS[take_out.__name__.replace("_", "-")] = Regression(take_out, plot, kind)
        return take_out

    return register


def _returning(value):
    async def method(*_, **__):
        return value

    return method


def _journal_options(**changes):
    usual = wiring.journal_options
    return patch.object(wiring, "journal_options", lambda *args: replace(usual(*args), **changes))


def _strict_order(*priorities):
    def next_share(line):
        admitted = filter(line._admits, line._items) if line._root.held < line._slots else ()
        return min(admitted, key=lambda share: priorities.index(share.priority), default=None)

    return patch.object(FairLine, "_next_share", next_share)


@regression("broken_class", faults.STARVATION)
def going_ahead_when_the_journal_is_full():
    return _journal_options(required=True)


@regression("pages_are_refused", faults.STARVATION)
def going_ahead_when_pages_are_refused():
    return patch.object(PageWriter, "_is_lasting", lambda *_: False)


@regression("pages_need_a_label", faults.LEAK)
def labels_on_pages():
    return _journal_options(labels={})


@regression("quota_and_crash", faults.LEAK)
def honest_durable_gauge():
    return patch.object(journal.Journal, "durable", True)


@regression("empty_pages_are_deleted", faults.LEAK)
def rewriting_deleted_pages():
    usual = Page.merge

    def merge(page, lease):
        changes = usual(page, lease)
        if lease is None:
            page.stored = dict(page.wanted)
        return changes

    return patch.object(Page, "merge", merge)


@regression("class_is_corrected", faults.STARVATION)
def following_a_replaced_class():
    return patch.object(Recovery, "_compare_with_class", _returning(None))


@regression("long_outage", faults.NEEDLESS_RETAIN)
def trusting_old_entries():
    return patch.multiple(reclaim, only_we_led=lambda *_: None, decide_without_traces=lambda _: None)


@regression("steady_arrivals", faults.STARVATION)
def share_for_retries():
    return _strict_order(*Priority)


@regression("mass_deletion", faults.STARVATION)
def share_for_retries_beside_deletions():
    return _strict_order(*Priority)


@regression("capacity_hangs", faults.STARVATION)
def share_for_capacity_of_each_class():
    return _strict_order(*Priority)


@regression("cost_beside_stuck_claims", faults.COST)
def moving_stuck_entries_aside():
    return patch.object(Records, "_move_lingering", lambda _: None)


@regression("error_after_making_the_disk", faults.LEAK)
def distrusting_internal_errors():
    return patch.dict(entry._FROM_STATE[State.NEW], {Outcome.INTERNAL_ERROR: State.ENDED})


@regression("claim_changes_nodes", faults.LEAK)
def telling_nodes_disks_apart():
    usual = Recovery._outcome_of

    def judge(recovery, *args):
        outcome = usual(recovery, *args)
        return Outcome.PV_EXISTS if outcome is Outcome.FOREIGN_PV else outcome

    return patch.object(Recovery, "_outcome_of", judge)


@regression("chaos", faults.LEAK)
def storing_entries():
    return patch.multiple(Records, add=_returning(False), _store_what_is_missing=lambda _: None)


@regression("crash_after_deletion", faults.SECOND_DISK)
def removing_the_entry_before_the_disk():
    return patch.object(journal.Journal, "wait_until_removed", _returning(None))


@regression("chaos", faults.WRONG_DELETION)
def reading_the_volume_before_deleting():
    async def believe_the_cache(deletion, about):
        return await deletion._context.client.get(VOLUMES, Volume, about.name)

    return patch.object(VolumeController, "_still_to_delete", believe_the_cache)


@regression("restart_while_attached", faults.WRONG_DELETION)
def waiting_for_the_list_of_attachments():
    async def believe_the_cache(evidence):
        return evidence._cached.attachments

    return patch.object(Evidence, "_list_attachments", believe_the_cache)
