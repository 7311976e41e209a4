"""The remedies that can touch data. Build every such remedy here.

One that can end in a deleted disk begins with setting Retain. None clears a claimRef or makes a PV without one, since
any waiting claim, in any namespace, could then take that PV.
"""

import shlex
from collections.abc import Iterable

from provisioner.diagnose.state.cluster_state import ClusterState, Key
from provisioner.diagnose.wording import kubectl, listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Claim, Volume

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
    names = sorted({volume.metadata.name for volume in volumes if volume and volume.spec.reclaim_policy != "Retain"})
    if not names:
        return remedy
    command = kubectl("patch", "pv", *names, "-p", _RETAIN_PATCH)
    step = f"{_RETAIN_FIRST} of {listed('PV', names)} to Retain: {command}."
    return remedy if remedy.startswith(step) else f"{step} {remedy}"


def has_retain_step(remedy: str) -> bool:
    return _RETAIN_FIRST in remedy


def retain_before_claim_goes(state: ClusterState, claim: Claim, remedy: str) -> str:
    """For a remedy that can end with this claim deleted. A PV that cannot be seen may have any policy."""
    name = claim.spec.volume_name
    if name and name not in state.volumes and not state.knows("PersistentVolume"):
        command = kubectl("patch", "pv", name, "-p", _RETAIN_PATCH)
        return f"{_RETAIN_FIRST} of PV {name} to Retain: {command}. {remedy}"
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
    return retain_first(
        [volume],
        f"Save the manifest of PV {volume.metadata.name}, stop its pods, and delete it and its claim. Then create it "
        f"again with {change}, the policy Retain, and {RESERVED_FOR_CLAIM}. Create the claim last.",
    )


def outlast_deletion(volume: Volume) -> str:
    """For a bound PV that is being deleted."""
    return f"{create_again(volume, 'the same disk')} A deletion cannot be taken back."


def replace_removed_plugin(volume: Volume) -> str:
    return create_again(volume, "a csi source for the same disk") + " The storage system's CSI driver must run by then."


def move_command(claim: Key, zone: str = "") -> str:
    namespace, name = claim
    return own_command("move", f"pvc/{name}", "-n", namespace, *(["--to-zone", zone] if zone else []))


def rebind_command(claim: Key, volume_name: str) -> str:
    namespace, name = claim
    return own_command("rebind", f"pvc/{name}", f"pv/{volume_name}", "-n", namespace)


def own_command(*words: str) -> str:
    return f"`{shlex.join(['csi-provisioner', *words])}`"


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
