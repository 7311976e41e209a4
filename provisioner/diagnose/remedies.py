"""The remedies that can touch data. Build every such remedy here.

One that can end in a deleted disk begins with setting Retain. None clears a claimRef or makes a PV without one, since
any waiting claim, in any namespace, could then take that PV.
"""

from collections.abc import Iterable

from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.wording import kubectl, listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Attachment, Claim, Volume
from provisioner.volumes import repairs

_RETAIN_FIRST = "To keep the data, first set the reclaim policy"
_RETAIN_PATCH = '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'
RESERVED_FOR_CLAIM = "a claimRef that has the claim's namespace and name, so that no other claim takes it"
CREATE_VOLUME = f"Create a PV of that class, size and access mode, with {RESERVED_FOR_CLAIM}."
ASK_FINALIZER_OWNER = "Check the controller that owns the finalizer. If that is gone for good, remove the finalizer."
FENCE_NODE = (
    "If the node is down for good, make sure that its machine is off, and then give it the taint "
    "node.kubernetes.io/out-of-service, which frees its volumes."
)


def retain_first(volumes: Iterable[Volume | None], remedy: str) -> str:
    """For a remedy that can end with these PVs or their claims deleted."""
    return _after_retaining(
        (one.metadata.name for one in volumes if one and one.spec.reclaim_policy != "Retain"), remedy
    )


def _after_retaining(volume_names: Iterable[str], remedy: str) -> str:
    names = sorted(set(volume_names))
    if not names:
        return remedy
    command = kubectl("patch", "pv", *names, "-p", _RETAIN_PATCH)
    step = f"{_RETAIN_FIRST} of {listed('PV', names)} to Retain: {command}. "
    return step + remedy.replace(step, "")


def has_retain_step(remedy: str) -> bool:
    return _RETAIN_FIRST in remedy


def joined(remedies: Iterable[str]) -> str:
    """Each once, and those with a step that sets Retain first."""
    return " ".join(sorted(dict.fromkeys(remedies), key=lambda remedy: not has_retain_step(remedy)))


def retain_before_claim_goes(state: ClusterState, claim: Claim, remedy: str) -> str:
    """For a remedy that can end with this claim deleted. A PV that cannot be seen may have any policy."""
    name = claim.spec.volume_name
    if name and name not in state.volumes and not state.knows("PersistentVolume"):
        return _after_retaining([name], remedy)
    return retain_first([state.volumes.get(name)], remedy)


def retain_before_pods_go(state: ClusterState, pods: Iterable[Pod], remedy: str) -> str:
    """For a remedy that can end these pods. A deleted claim goes with its last pod, and an owned one with its owner."""
    claims = {}
    for pod in pods:
        for name in pod.claim_names:
            claim = state.claims.get((pod.metadata.namespace, name))
            if claim and (claim.metadata.deletion_timestamp or (pod.started and _is_owned_by(claim, pod))):
                claims[pod.metadata.namespace, name] = claim
    for claim in claims.values():
        remedy = retain_before_claim_goes(state, claim, remedy)
    return remedy


def _is_owned_by(claim: Claim, pod: Pod) -> bool:
    return any((owner.kind, owner.name) == ("Pod", pod.metadata.name) for owner in claim.metadata.owner_references)


def create_again(volume: Volume, change: str) -> str:
    """A PV's source and node affinity cannot be edited. `change` follows the words `create it again with`."""
    removal = "stop its workload, and delete it and its claim" if volume.status.phase == "Bound" else "and delete it"
    return retain_first(
        [volume],
        f"Save the manifest of PV {volume.metadata.name}, {removal}. Before any new claim, create it again with "
        f"{change}, the policy Retain, and {RESERVED_FOR_CLAIM}.",
    )


def outlast_deletion(volume: Volume) -> str:
    """For a bound PV that is being deleted."""
    return f"{create_again(volume, 'the same disk')} A deletion cannot be taken back."


def outlast_claim(state: ClusterState, claim: Claim) -> str:
    """For a claim that is being deleted, and is still wanted."""
    if not claim.spec.volume_name:
        return "Create the claim again once it has gone."
    return retain_before_claim_goes(state, claim, give_to_next_claim(claim))


def give_to_next_claim(claim: Claim) -> str:
    command = rebind_command(key_of(claim), claim.spec.volume_name)
    return f"Once the claim has gone, {command} gives its data to the next claim of that name."


def replace_removed_plugin(volume: Volume) -> str:
    return create_again(volume, "a csi source for the same disk") + " The storage system's CSI driver must run by then."


def detach_from_lost_node(attachment: Attachment) -> str:
    command = kubectl("delete", "volumeattachment", attachment.metadata.name)
    return (
        f"Make sure that the machine of node {attachment.spec.node_name} is off, and then have the attacher detach the "
        f"disk with {command}. Remove that object's finalizer only once the disk is really detached."
    )


def start_empty(volume: Volume) -> str:
    """For a disk inside a node that is gone."""
    return retain_first(
        [volume],
        "The data is on that node alone, so bring the node back under its name. If it is gone for good, and the "
        "application can start without this data, delete the claim and then its pod. A StatefulSet makes both again, "
        "with an empty volume.",
    )


def move_command(claim: Key, zone: str = "") -> str:
    return f"`{repairs.move_command(*claim, zone)}`"


def rebind_command(claim: Key, volume_name: str) -> str:
    return f"`{repairs.rebind_command(*claim, volume_name)}`"


def hand_over(volume: Volume, claim: Key) -> str:
    """For a Released PV. Its data is offered only within the namespace whose claim wrote it."""
    owner = volume.spec.claim_ref
    if owner and owner.namespace not in ("", claim[0]):
        return (
            f"PV {volume.metadata.name} has the data of namespace {owner.namespace}, so use another PV unless its "
            "owner hands it over."
        )
    command = rebind_command(claim, volume.metadata.name)
    return retain_first(
        [volume], f"To give the data on PV {volume.metadata.name} to claim {claim[1]} and to no other, use {command}."
    )
