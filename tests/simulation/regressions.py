"""Ways to take a fix or a safeguard out of the sidecar. The simulation must notice each, or it proves nothing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from provisioner.csi.connection import Driver
from provisioner.errors import Refusal
from provisioner.kube.api.resources import LEASES, VOLUMES
from provisioner.kube.api.types import Volume
from provisioner.kube.client import Json
from provisioner.kube.election import Election
from provisioner.kube.fairness import FairLine, Priority
from provisioner.kube.workqueue import WorkQueue
from provisioner.sidecar import wiring
from provisioner.sidecar.claims import reclaim, recovery, traces
from provisioner.sidecar.claims.calls import DriverCalls
from provisioner.sidecar.claims.confirmation import CleanUp
from provisioner.sidecar.claims.pending import PauseDetector
from provisioner.sidecar.claims.recovery import Recovery
from provisioner.sidecar.claims.source_finalizers import SourceFinalizerController
from provisioner.sidecar.claims.volume_writer import VolumeWriter
from provisioner.sidecar.deletion import VolumeController
from provisioner.sidecar.evidence import Evidence
from provisioner.sidecar.journal import entry, journal, records
from provisioner.sidecar.journal import format as page_format
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.page import Page
from provisioner.sidecar.journal.records import Records
from provisioner.sidecar.journal.store import Store
from provisioner.sidecar.journal.writer import PageWriter
from provisioner.sidecar.leadership import Leadership
from provisioner.topology import allowed, requirement, translation
from provisioner.volumes import disks, sources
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


async def _for_ever(*_):
    await asyncio.Future()


def _journal_options(**changes):
    usual = wiring.journal_options
    return patch.object(wiring, "journal_options", lambda *args: replace(usual(*args), **changes))


def _strict_order(*priorities):
    def next_share(line):
        admitted = filter(line._admits, line._items) if line._root.held < line._slots else ()
        return min(admitted, key=lambda share: priorities.index(share.priority), default=None)

    return patch.object(FairLine, "_next_share", next_share)


# The journal, and fair shares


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


@regression("crash_during_a_call", faults.LEAK)
def storing_entries():
    return patch.multiple(Records, add=_returning(False), _store_what_is_missing=lambda _: None)


# Deletion


@regression("crash_after_deletion", faults.SECOND_DISK)
def removing_the_entry_before_the_disk():
    return patch.object(journal.Journal, "wait_until_removed", _returning(None))


@regression("retain_behind_a_late_watch", faults.WRONG_DELETION)
def reading_the_volume_before_deleting():
    async def believe_the_cache(deletion, about):
        return await deletion._context.client.get(VOLUMES, Volume, about.name)

    return patch.object(VolumeController, "_still_to_delete", believe_the_cache)


@regression("restart_while_attached", faults.WRONG_DELETION)
def waiting_for_the_list_of_attachments():
    async def believe_the_cache(evidence):
        return evidence._cached.attachments

    return patch.object(Evidence, "_list_attachments", believe_the_cache)


@regression("attachment_behind_a_late_watch", faults.WRONG_DELETION)
def listing_attachments_before_deleting():
    return waiting_for_the_list_of_attachments()


@regression("second_volume_behind_a_late_watch", faults.WRONG_DELETION)
def showing_that_the_cache_of_volumes_is_current():
    return patch.object(Evidence, "_send_nonce_through_watch", _returning(None))


@regression("second_volume_spells_the_id_otherwise", faults.WRONG_DELETION)
def one_identity_for_a_disk():
    return patch.object(disks, "_AZURE_RESOURCE", "/no-such-prefix/")


# Evidence that a disk without a PV is unused


@regression("disk_is_kept_by_hand_after_a_crash", faults.WRONG_DELETION)
def marking_the_entry_before_the_volume():
    return patch.object(journal.Journal, "mark", _returning(None))


@regression("crash_beside_a_marked_entry", faults.NEEDLESS_RETAIN)
def marking_a_few_large_entries_one_by_one():
    return patch.object(records, "_MANY_NEIGHBOURS", 0)


@regression("crash_just_before_the_volume_is_written", faults.NEEDLESS_RETAIN)
def reading_the_history_of_volumes():
    return patch.object(traces, "volume_in_history", _returning(None))


@regression("disk_is_kept_during_a_roll_back", faults.WRONG_DELETION)
def looking_for_another_sidecars_event():
    return patch.object(traces, "succeeded_event", _returning(False))


@regression("disk_is_kept_during_a_roll_back", faults.WRONG_DELETION)
def knowing_that_events_expire():
    return patch.object(reclaim, "EVENT_SECONDS", float("inf"))


@regression("disk_is_kept_during_a_roll_back", faults.WRONG_DELETION)
def noticing_another_programs_term():
    return patch.object(reclaim, "only_we_led", lambda *_: True)


@regression("disk_is_kept_beside_a_paused_sidecar", faults.WRONG_DELETION)
def noticing_a_pause():
    return patch.object(PauseDetector, "was_paused_lately", lambda _: False)


@regression("namespace_is_restored", faults.WRONG_DELETION)
def noticing_a_restored_page():
    return patch.object(Page, "was_restored", lambda *_: False)


@regression("larger_claim_is_offered_a_retained_disk", faults.WRONG_DELETION)
def deleting_nothing_under_retain():
    usual = reclaim.decide_without_traces
    return patch.object(reclaim, "decide_without_traces", lambda known: usual(known._replace(reclaim_policy="Delete")))


@regression("claim_is_made_again_for_its_retained_disk", faults.STARVATION)
def passing_over_a_released_volume():
    def any_other_volume(writer, entry):
        return next(iter(writer._informers.volume_index.volumes_of_disk(entry.handle)), None)

    return patch.object(VolumeWriter, "_other_volume_in_use", any_other_volume)


# Following a disk to its end


@regression("error_after_making_the_disk", faults.LEAK)
def following_a_disk_under_retain():
    async def give_up(recovering, unwanted, *_):
        recovering._journal.report(unwanted, Outcome.GIVEN_UP)

    return patch.object(Recovery, "_find_and_keep", give_up)


@regression("slow_copy_outlives_its_claim", faults.LEAK)
def holding_the_source_of_a_slow_copy():
    return patch.object(State, "needs_source", property(lambda state: state.pins_claim))


@regression("claim_moves_to_a_node_with_other_ids", faults.LEAK)
def comparing_two_nodes_ids():
    return patch.object(Recovery, "_judge_displaced", _returning(None))


@regression("claim_goes_while_the_driver_is_away", faults.NEEDLESS_DISK)
def checking_the_claim_after_a_wait():
    async def wait_for_the_driver(calls, _):
        await calls._context.driver.wait_if_away("CreateVolume")

    return patch.object(DriverCalls, "_wait_until_ready", wait_for_the_driver)


@regression("nodes_are_replaced_while_a_claim_fails", faults.WRONG_PLACE)
def following_the_nodes_for_as_long_as_a_claim_fails():
    usual = journal.Journal.store_call

    async def stop_at_three(self, request, *args):
        earlier = self.of_claim(request.claim.uid)
        return earlier[-1] if len(earlier) >= 3 else await usual(self, request, *args)

    return patch.object(journal.Journal, "store_call", stop_at_three)


# A Lease is no authority


def _believing_a_waiting_claims_entry():
    def with_the_classes_mount_options(stored, built):
        return replace(stored, mount_options=built.mount_options)

    return patch.object(recovery, "confirmed_request", with_the_classes_mount_options)


def _believing_a_deleted_claims_entry():
    return patch.object(recovery, "clean_up_of", lambda stored, *_: CleanUp(stored, may_write_volume=True))


@regression("entry_names_another_secret", faults.EXPOSED_SECRET)
def confirming_an_entrys_secret():
    return _believing_a_waiting_claims_entry()


@regression("entry_asks_for_another_volume", faults.WRONG_VOLUME)
def confirming_an_entrys_volume():
    return _believing_a_waiting_claims_entry()


@regression("page_is_forged", faults.EXPOSED_SECRET)
def distrusting_a_new_page():
    return _believing_a_deleted_claims_entry()


@regression("class_is_gone_after_a_crash", faults.EXPOSED_SECRET)
def reading_no_secret_without_a_class():
    return _believing_a_deleted_claims_entry()


@regression("entry_gets_the_policy_delete", faults.WRONG_DELETION)
def taking_the_policy_from_the_class():
    return _believing_a_deleted_claims_entry()


@regression("crash_during_a_call", faults.EXPOSED_SECRET)
def storing_no_mount_options():
    return patch.object(page_format, "_without_mount_options", lambda request: request)


@regression("entry_holds_nonsense", faults.EXCEPTION)
def checking_an_entrys_values():
    return patch.object(page_format, "_check_request", lambda _: None)


@regression("pages_cannot_be_listed", faults.STARVATION)
def going_ahead_without_a_list_of_pages():
    async def only_list(store):
        for lease in await store._client.list_all(LEASES, Json, store._options.namespace):
            yield lease

    return patch.multiple(Store, _each_lease=only_list, _server_answers=_returning(False))


# Leading, and a driver that is away


@regression("leader_is_cut_off", faults.TWO_LEADERS)
def stopping_when_the_lease_is_lost():
    return patch.multiple(Election, guard=lambda _: None, hold=_for_ever)


@regression("leader_loses_its_driver", faults.STARVATION)
def giving_way_without_a_driver():
    return patch.object(Leadership, "_give_way_without_a_driver", _for_ever)


@regression("leader_loses_its_driver", faults.STARVATION)
def noticing_a_frozen_driver():
    return patch.object(Driver, "_notice_silence", _for_ever)


@regression("standby_has_no_driver", faults.STARVATION)
def standing_aside_without_a_driver():
    usual = Election.acquire
    return patch.object(Election, "acquire", lambda election, eligible: usual(election, lambda: True))


@regression("node_has_no_driver", faults.STARVATION)
def taking_no_claims_without_a_driver():
    return patch.multiple(Driver, present=True, answers_probe=_returning(True))


@regression("driver_returns", faults.STARVATION)
def ending_back_offs_when_the_driver_returns():
    return patch.object(WorkQueue, "end_backoffs", lambda _: None)


# Copies


@regression("crash_during_a_copy", faults.LEAK)
def protecting_the_source():
    return patch.object(SourceFinalizerController, "protect", _returning(None))


@regression("crash_during_a_copy", faults.HELD_SOURCE)
def releasing_the_source():
    return patch.object(SourceFinalizerController, "_release", _returning(None))


@regression("source_is_deleted_while_its_copy_waits", faults.HELD_SOURCE)
def cloning_a_deleted_source():
    usual = sources.check_clone

    def check_as_if_unprotected(request, claim, *args):
        return usual(request, claim and replace(claim, metadata=replace(claim.metadata, finalizers=())), *args)

    return patch.object(sources, "check_clone", check_as_if_unprotected)


@regression("source_goes_as_its_copy_begins", faults.LEAK)
def refusing_a_source_that_has_just_gone():
    usual = SourceFinalizerController.protect

    async def protect_if_it_is_there(controller, source):
        with suppress(Refusal):
            await usual(controller, source)

    return patch.object(SourceFinalizerController, "protect", protect_if_it_is_there)


@regression("source_is_cloned_behind_a_late_watch", faults.HELD_SOURCE)
def looking_at_a_source_when_its_volume_appears():
    return patch.object(SourceFinalizerController, "_volume_changed", lambda *_: None)


# Places


@regression("chaos", faults.WRONG_PLACE)
def preferring_the_selected_node():
    usual = requirement._for_node
    return patch.object(requirement, "_for_node", lambda *args: requirement.Requirement(usual(*args).requisite))


@regression("key_has_a_preset", faults.WRONG_PLACE)
def guarding_a_translated_volume():
    return patch.object(translation, "guards_for", lambda *_: ())


@regression("zonal_disk_outlives_its_nodes", faults.WRONG_PLACE)
def passing_on_the_term_as_written():
    return patch.object(allowed, "_in_own_right", lambda *_: ((), ()))


@regression("class_names_a_key_of_few_nodes", faults.WRONG_PLACE)
def keeping_every_key_of_a_term():
    usual = allowed._of_term

    def with_the_keys_that_all_nodes_have(index, policy, choices, selected):
        common = {key: values for key, values in choices.items() if all(key in keys for keys in index.key_sets())}
        return usual(index, policy, common, selected)

    return patch.object(allowed, "_of_term", with_the_keys_that_all_nodes_have)
