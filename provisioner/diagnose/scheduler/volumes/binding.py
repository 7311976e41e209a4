"""Which PV a claim can bind to, and why one that nearly fits does not."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from provisioner.diagnose import remedies
from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Coverage, NodeSet
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.wording import describe_selector
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.selectors import Selector, matches, without_fields
from provisioner.kube.api.types import PROVISIONED_BY, Claim, Volume
from provisioner.topology.segments import short_list
from provisioner.volumes.drivers import driver_behind

_MOST_DIFFERENCES = 2  # A PV that differs in more ways was not meant for the claim.


class Mismatch(NamedTuple):
    """`clause` follows the words `PV NAME,`."""

    clause: str
    remedy: str


def claims_of(state: ClusterState, pod: Pod) -> dict[str, Claim | None]:
    """An ephemeral volume's claim is made from its template if it does not exist yet."""
    found: dict[str, Claim | None] = {}
    for volume in pod.spec.volumes:
        if name := pod.claim_name(volume):
            found[name] = state.claims.get((pod.metadata.namespace, name))
            if found[name] is None and volume.ephemeral:
                found[name] = from_template(volume.ephemeral.volume_claim_template, name, pod.metadata.namespace)
    return found


def from_template(template: Claim, name: str, namespace: str) -> Claim:
    return Claim(replace(template.metadata, name=name, namespace=namespace, creation_timestamp=None), template.spec)


def is_reserved_for(volume: Volume, claim: Claim) -> bool:
    owner = volume.spec.claim_ref
    if owner is None or (owner.namespace or claim.metadata.namespace, owner.name) != key_of(claim):
        return False
    if claim.metadata.uid:
        return owner.uid in ("", claim.metadata.uid)
    if volume.status.phase in ("Released", "Failed"):
        # In a dump without UIDs, only the phase shows that the PV was an earlier claim's.
        return not owner.uid and not claim.status.phase
    return True


def differences(claim: Claim, class_name: str, volume: Volume) -> Iterator[Mismatch]:
    """What keeps any PV from a claim. A manifest of a PV may leave out its size and access modes."""
    remedy = "Change the PV, or create the claim again to fit it."
    if volume.class_name != class_name:
        clause = f'whose class is "{volume.class_name}" and not "{class_name}"'
        if class_name and not claim.class_name:
            clause += ", the default class that the claim gets"
        yield Mismatch(clause, f'Create the claim again with storageClassName: "{volume.class_name}".')
    if volume.spec.capacity and volume.size < claim.size:
        yield Mismatch(f"which has {format_bytes(volume.size)} and not {format_bytes(claim.size)}", remedy)
    if volume.spec.volume_mode != claim.spec.volume_mode:
        yield Mismatch(f"whose volumeMode is {volume.spec.volume_mode} and not {claim.spec.volume_mode}", remedy)
    offered = volume.spec.volume_attributes_class_name or ""
    wanted = claim.spec.volume_attributes_class_name or ""
    if offered != wanted:
        yield Mismatch(f'whose VolumeAttributesClass is "{offered}" and not "{wanted}"', remedy)
    if volume.metadata.deletion_timestamp:
        yield Mismatch("which is being deleted", remedies.create_again(volume, "the same disk"))


def lacking_modes(claim: Claim, volume: Volume) -> Iterator[Mismatch]:
    lacking = set(claim.spec.access_modes) - set(volume.spec.access_modes)
    if lacking and volume.spec.access_modes:
        remedy = "Add that mode to the PV if its storage supports it, or create the claim again without it."
        yield Mismatch(f"which lacks the access mode {short_list(sorted(lacking))}", remedy)


def held_by_another(volume: Volume, claim: Claim) -> Mismatch:
    """For a PV whose claimRef is not that of this claim."""
    owner = volume.spec.claim_ref
    who = f"claim {owner.namespace}/{owner.name}" if owner else "a claim"
    if volume.status.phase not in ("Released", "Failed"):
        return Mismatch(f"which belongs to {who}", "A PV serves one claim, as its claimRef says. Use another PV.")
    return Mismatch(
        f"which is {volume.status.phase}: its claimRef still names the deleted {who}",
        remedies.hand_over(volume, key_of(claim)),
    )


def _why_not_free(claim: Claim, class_name: str, selector: Selector | None, volume: Volume) -> Iterator[Mismatch]:
    if volume.spec.claim_ref:
        yield held_by_another(volume, claim)
    elif volume.status.phase not in ("", "Available"):
        remedy = "See the PV's events, and check that kube-controller-manager runs."
        yield Mismatch(f"which is {volume.status.phase} and not Available", remedy)
    yield from differences(claim, class_name, volume)
    yield from lacking_modes(claim, volume)
    if not matches(selector, volume.metadata.labels):
        clause = f"whose labels do not match the claim's selector, {describe_selector(selector)}"
        yield Mismatch(clause, "Label the PV, or create the claim again with another selector.")


def _selector_of(claim: Claim) -> Selector | None:
    try:
        return msgspec.convert(claim.spec.selector or {}, Selector)
    except msgspec.ValidationError:
        return None


class Offer(NamedTuple):
    volume: Volume
    nodes: NodeSet


class Offers:
    """The PVs that fit a claim, the smallest first. On each node, the claim gets the first that the node can reach."""

    def __init__(self, offers: Iterable[Offer], nodes: Nodes) -> None:
        self._nodes = nodes
        self._offers = {offer.volume.metadata.name: offer for offer in offers}
        self._drivers = {driver_behind(offer.volume) for offer in self._offers.values()}
        self._coverage = Coverage((offer.nodes for offer in self._offers.values()), nodes.none)
        # Local PVs may be thousands, so those are filed under their node. All others are under "".
        self._names_by_node: dict[str, list[str]] = defaultdict(list)
        for name, offer in self._offers.items():
            self._names_by_node[offer.nodes.first if len(offer.nodes) == 1 else ""].append(name)

    @property
    def best(self) -> Volume | None:
        return next((offer.volume for offer in self._offers.values()), None)

    @property
    def nodes(self) -> NodeSet:
        return self._coverage.nodes

    @property
    def names(self) -> list[str]:
        return list(self._offers)

    def on(self, node: str) -> Volume | None:
        if node not in self.nodes:
            return None
        firsts = (self._first_on(node, self._names_by_node.get(filed, ())) for filed in (node, ""))
        return min(filter(None, firsts), key=_size_and_name)

    def nodes_by_driver(self) -> dict[str, NodeSet]:
        if len(self._drivers) == 1:
            return dict.fromkeys(self._drivers, self.nodes)
        found = dict.fromkeys(self._drivers, self._nodes.none)
        for offer in self._chosen():
            found[driver_behind(offer.volume)] |= offer.nodes
        return found

    def after(self, others: Iterable["Offers"]) -> "Offers":
        """What is left once other claims of the same pod have chosen."""
        rivals = [other for other in others if not other._offers.keys().isdisjoint(self._offers.keys())]
        if not rivals:
            return self
        left = dict(self._offers)
        for volume, taken in (offer for rival in rivals for offer in rival._chosen()):
            if offer := left.get(volume.metadata.name):
                left[volume.metadata.name] = Offer(volume, offer.nodes - taken)
        return Offers(left.values(), self._nodes)

    def withdraw(self, name: str) -> None:
        if offer := self._offers.pop(name, None):
            self._coverage.remove(offer.nodes)

    def _first_on(self, node: str, names: Iterable[str]) -> Volume | None:
        left = filter(None, map(self._offers.get, names))
        return next((offer.volume for offer in left if node in offer.nodes), None)

    def _chosen(self) -> Iterator[Offer]:
        """Each PV with the nodes on which it is the first."""
        left = self.nodes
        for volume, nodes in self._offers.values():
            if not left:
                return
            yield Offer(volume, nodes & left)
            left -= nodes


class FreeVolumes:
    """Claims that ask for the same get the same answer, so answers are kept by what is asked."""

    def __init__(self, state: ClusterState, nodes: Nodes) -> None:
        self._state = state
        self._nodes = nodes
        self._offers: dict[Hashable, Offers] = {}
        self._nearest: dict[Hashable, Volume | None] = {}

    def offers(self, claim: Claim) -> Offers:
        """A PV that is reserved for the claim is the only one, whatever its access modes and labels."""
        class_name = self._state.class_name_of(claim)
        for volume in self._naming(claim):
            if is_reserved_for(volume, claim) and not any(self._differences_if_reserved(claim, volume)):
                return Offers([self._offer(volume)], self._nodes)
        question = _question(claim, class_name)
        if question not in self._offers:
            selector = _selector_of(claim)
            free = (self._state.volumes[name] for name in self._unclaimed.get(class_name, ()))
            fitting = (volume for volume in free if not any(_why_not_free(claim, class_name, selector, volume)))
            self._offers[question] = Offers(map(self._offer, fitting), self._nodes)
        return self._offers[question]

    def near_miss(self, claim: Claim) -> Mismatch | None:
        """For a claim that no PV fits: the PV that comes nearest. Its clause starts with the words `PV NAME`."""
        class_name = self._state.class_name_of(claim)
        if volumes := self._naming(claim):
            volume = volumes[0]
            reasons = [] if is_reserved_for(volume, claim) else [held_by_another(volume, claim)]
            return _told(volume, [*reasons, *self._differences_if_reserved(claim, volume)])
        question = _question(claim, class_name)
        selector = _selector_of(claim)
        if question not in self._nearest:
            judged = [(one, list(_why_not_free(claim, class_name, selector, one))) for one in self._reusable]
            near = [(volume, reasons) for volume, reasons in judged if len(reasons) <= _MOST_DIFFERENCES]
            # A PV that is in use is the least likely to have been meant.
            nearest = min(near, key=lambda one: (one[0].status.phase == "Bound", len(one[1])), default=None)
            self._nearest[question] = nearest[0] if nearest else None
        found = self._nearest[question]
        return _told(found, list(_why_not_free(claim, class_name, selector, found))) if found else None

    def left_behind(self, claim: Key) -> list[Volume]:
        """The kept PVs of earlier claims of this name, the newest first."""
        kept = [
            volume
            for volume in self._by_claim.get(claim, ())
            if volume.status.phase == "Released" and volume.spec.reclaim_policy == "Retain"
        ]
        return sorted(kept, key=lambda volume: -(volume.metadata.created_at or 0))

    def take(self, name: str) -> None:
        if name in self._state.volumes:
            for offers in self._offers.values():
                offers.withdraw(name)

    def _differences_if_reserved(self, claim: Claim, volume: Volume) -> Iterator[Mismatch]:
        """Kubernetes binds a reserved PV of any class, but the scheduler looks only at those of the claim's."""
        class_name = self._state.class_name_of(claim)
        storage_class = self._state.classes.get(class_name)
        return differences(
            claim, class_name if storage_class and storage_class.waits_for_pod else volume.class_name, volume
        )

    def _offer(self, volume: Volume) -> Offer:
        affinity = volume.spec.node_affinity
        return Offer(volume, self._nodes.selected(without_fields(affinity.required if affinity else None)))

    def _naming(self, claim: Claim) -> list[Volume]:
        """The PVs whose claimRef has this claim's name. It may be that of an earlier claim."""
        keys = (key_of(claim), ("", claim.metadata.name))
        return sorted((volume for key in keys for volume in self._by_claim.get(key, ())), key=_size_and_name)

    @cached_property
    def _smallest_first(self) -> list[Volume]:
        return sorted(self._state.volumes.values(), key=_size_and_name)

    @cached_property
    def _unclaimed(self) -> dict[str, list[str]]:
        by_class = defaultdict(list)
        for volume in self._smallest_first:
            if volume.spec.claim_ref is None:
                by_class[volume.class_name].append(volume.metadata.name)
        return by_class

    @cached_property
    def _by_claim(self) -> dict[Key, list[Volume]]:
        found = defaultdict(list)
        for volume in self._state.volumes.values():
            if owner := volume.spec.claim_ref:
                found[owner.namespace, owner.name].append(volume)
        return found

    @cached_property
    def _reusable(self) -> list[Volume]:
        """All PVs but those that a provisioner made for a claim that still has them."""
        return [
            volume
            for volume in self._smallest_first
            if volume.status.phase not in ("", "Bound") or PROVISIONED_BY not in volume.metadata.annotations
        ]


def _size_and_name(volume: Volume) -> tuple[int, str]:
    return volume.size, volume.metadata.name


def _question(claim: Claim, class_name: str) -> Hashable:
    spec = claim.spec
    wanted = (claim.size, spec.access_modes, spec.volume_mode, spec.volume_attributes_class_name, repr(spec.selector))
    return class_name, claim.class_name, wanted


def _told(volume: Volume, reasons: list[Mismatch]) -> Mismatch | None:
    if not reasons:
        return None
    clauses = ", and ".join(reason.clause for reason in reasons)
    return Mismatch(f"PV {volume.metadata.name}, {clauses}", remedies.joined(one.remedy for one in reasons))
