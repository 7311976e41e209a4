"""Whether a group's pods would run again on other PVs, by the scheduler's model. No I/O.

The model is changed as the plan goes on, so that each group is judged with those before it in their new places.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.state.cluster_state import Key, key_of
from provisioner.diagnose.state.manifests import Workload
from provisioner.errors import Refusal
from provisioner.kube.api.pods import Affinity, ClaimSource, Pod, PodStatus, PodVolume
from provisioner.kube.api.types import BriefMeta, Claim, Volume
from provisioner.repair.replace.records import NAMESPACE, Record, Stage
from provisioner.repair.selection import ordinal_of
from provisioner.repair.swap.pods import check_comes_back, controller_of, is_ready, must_stop
from provisioner.volumes.repairs import REPAIR, finishing_command, repair_of


class Placement:
    """`records` are all that are unfinished. The claims of those that are `dealt_with` need no plan."""

    def __init__(self, cluster: Cluster, records: Sequence[Record] = (), dealt_with: Sequence[Record] = ()) -> None:
        self.cluster = cluster
        self.state = cluster.state
        self.dealt_with = {(each.claim.namespace, each.claim.name) for one in dealt_with for each in one.members}
        unfinished = (record for record in records if record.stage is not Stage.WAITING)
        self._records = {name: record for record in unfinished for name in _volumes_of(record)}
        self._users: dict[Key, list[Pod]] = defaultdict(list)
        for pod in self.state.pods.values():
            if not pod.finished and not pod.metadata.deletion_timestamp:
                for name in dict.fromkeys(pod.claim_names):
                    self._users[pod.metadata.namespace, name].append(pod)
        self._workloads: dict[str, list[tuple[str, Workload]]] = defaultdict(list)
        for kind in ("StatefulSet", "Deployment"):
            for (namespace, _), workload in self.state.tables[kind].items():
                self._workloads[namespace].append((kind, workload))
        self._mended: set[Key] = set()

    def volume_of(self, claim: Claim) -> Volume | None:
        volume = self.state.volumes.get(claim.spec.volume_name)
        return volume if volume and volume.spec.claim_ref and volume.spec.claim_ref.uid == claim.metadata.uid else None

    def replaceable_volume(self, claim: Claim) -> Volume:
        """Raises Refusal unless the claim is Bound, and it and its PV are left alone by everyone else."""
        name, volume = claim.metadata.name, self.volume_of(claim)
        self.check_not_in_repair(claim.spec.volume_name)
        if claim.metadata.deletion_timestamp or (volume and volume.metadata.deletion_timestamp):
            raise Refusal(f"Claim {name} or its PV is being deleted.", self._ask_explain(claim))
        if volume is None or claim.status.phase != "Bound":
            raise Refusal(f"Claim {name} is {claim.status.phase} and not Bound.", self._ask_explain(claim))
        if any(owner.kind == "Pod" for owner in claim.metadata.owner_references):
            raise Refusal(f"Claim {name} belongs to a pod, so an eviction would delete it.", "Leave this claim out.")
        return volume

    def check_not_in_repair(self, volume_name: str) -> None:
        volume = self.state.volumes.get(volume_name)
        if record := self._records.get(volume_name):
            command = finishing_command(record.operation, record.namespace, record.members[0].claim.name)
            raise Refusal(
                f"PV {volume_name} is in an unfinished {record.operation}.", f"First finish that: `{command}`."
            )
        if repair := volume and repair_of(volume):
            raise Refusal(
                f"PV {volume_name} is marked as being in a {repair.operation}, and no record of that was found.",
                f"Try `{repair.command}`. If the record has been deleted from namespace {NAMESPACE}, check the PV's "
                f"node affinity, leave its policy at Retain, and remove its annotation {REPAIR}.",
            )

    def users(self, claims: Iterable[Claim]) -> list[Pod]:
        """For a claim that no pod uses now, the pod that its workload would make, if there is one."""
        pods = (pod for claim in claims for pod in self._users.get(key_of(claim)) or self._future_users(claim))
        return list({key_of(pod): pod for pod in pods}.values())

    def stateful_set_of(self, claim: Claim) -> Workload | None:
        sets = (each for kind, each in self._workloads[claim.metadata.namespace] if kind == "StatefulSet")
        return next((each for each in sets if ordinal_of(each, claim.metadata.name) is not None), None)

    def check_can_stop(self, pods: Sequence[Pod]) -> None:
        check_comes_back(pods)
        for pod in filter(must_stop, pods):
            if earlier := self._unready_predecessor(pod):
                raise Refusal(
                    f"The StatefulSet would not create pod {pod.metadata.name} again while pod {earlier} is not ready.",
                    f"Mend {earlier} first.",
                )

    def try_out(self, pods: Sequence[Pod], volumes: Mapping[str, Volume], among: NodeSet) -> str:
        """The node of the first pod, if all could run among those nodes with these PVs. Raises Refusal."""
        with self._changed(pods, volumes):
            return self._place(pods, among)

    def settle(self, pods: Sequence[Pod], volumes: Mapping[str, Volume], among: NodeSet) -> None:
        """For what `try_out` has passed."""
        for pod in pods:
            self.cluster.evict(key_of(pod))
        self.state.volumes.update(volumes)
        self._place(pods, among)
        self._mended.update(map(key_of, pods))

    @contextmanager
    def _changed(self, pods: Sequence[Pod], volumes: Mapping[str, Volume]) -> Iterator[None]:
        evicted = [self.cluster.evict(key_of(pod)) for pod in pods]
        before = {name: self.state.volumes[name] for name in volumes}
        self.state.volumes.update(volumes)
        try:
            yield
        finally:
            for pod in pods:
                self.cluster.evict(key_of(pod))
            self.state.volumes.update(before)
            for pod in filter(None, evicted):
                self.cluster.place(pod)

    def _place(self, pods: Sequence[Pod], among: NodeSet) -> str:
        nodes = []
        for pod in map(self._successor, pods):
            verdict = Verdict(self.cluster, pod)
            if conflict := verdict.conflict():
                because = "; ".join(clause for _, clause in conflict)
                raise Refusal(f"Pod {pod.metadata.name} could not run there: {because}.", "")
            if not verdict.usable & among:
                raise Refusal(f"Pod {pod.metadata.name} could run only on nodes for which no disk can be made.", "")
            nodes.append(verdict.best_of(verdict.usable & among).first)
            self.cluster.place(replace(pod, spec=replace(pod.spec, node_name=nodes[-1])))
        return nodes[0] if nodes else ""

    def _successor(self, pod: Pod) -> Pod:
        """It keeps its node only if its template names one, and gets its ephemeral volumes anew wherever it goes."""
        workload = self._workload_of(pod)
        node_name = workload.spec.template.spec.node_name if workload else ""
        volumes = tuple(volume for volume in pod.spec.volumes if not volume.ephemeral)
        spec = replace(pod.spec, node_name=node_name if pod.metadata.uid else pod.spec.node_name, volumes=volumes)
        return replace(pod, spec=spec, status=PodStatus())

    def _workload_of(self, pod: Pod) -> Workload | None:
        """A ReplicaSet is named after its Deployment, with a hash."""
        owner, namespace = controller_of(pod), pod.metadata.namespace
        if owner is None or owner.kind not in ("StatefulSet", "ReplicaSet"):
            return None
        if owner.kind == "StatefulSet":
            return self.state.tables["StatefulSet"].get((namespace, owner.name))
        return self.state.tables["Deployment"].get((namespace, owner.name.rpartition("-")[0]))

    def _unready_predecessor(self, pod: Pod) -> str:
        owner, workload = controller_of(pod), self._workload_of(pod)
        if not (owner and workload and owner.kind == "StatefulSet"):
            return ""
        ordinal = pod.metadata.name.rpartition("-")[2]
        if workload.spec.pod_management_policy != "OrderedReady" or not ordinal.isdecimal():
            return ""
        for number in range(workload.spec.ordinals.start, int(ordinal)):
            key = (pod.metadata.namespace, f"{owner.name}-{number}")
            earlier = self.state.pods.get(key)
            is_mended = key in self._mended or (earlier and self._is_dealt_with(earlier))
            if not is_mended and not (earlier and is_ready(earlier)):
                return key[1]
        return ""

    def _is_dealt_with(self, pod: Pod) -> bool:
        return any((pod.metadata.namespace, name) in self.dealt_with for name in pod.claim_names)

    def _future_users(self, claim: Claim) -> Iterator[Pod]:
        namespace, name = key_of(claim)
        for _, workload in self._workloads[namespace]:
            template = workload.spec.template
            pod_name, volumes = workload.metadata.name, list(template.spec.volumes)
            if (ordinal := ordinal_of(workload, name)) is not None:
                pod_name += f"-{ordinal}"
                stems = (each.metadata.name for each in workload.spec.volume_claim_templates)
                volumes += (PodVolume(stem, ClaimSource(f"{stem}-{pod_name}")) for stem in stems)
            pod = Pod(BriefMeta(pod_name, namespace, labels=template.metadata.labels), template.spec)
            if ordinal is not None and 0 < workload.spec.replicas <= ordinal - workload.spec.ordinals.start:
                pod = _alone(pod)
            existing = tuple(each for each in volumes if (namespace, pod.claim_name(each)) in self.state.claims)
            if name in map(pod.claim_name, existing):
                yield replace(pod, spec=replace(pod.spec, volumes=existing))

    @staticmethod
    def _ask_explain(claim: Claim) -> str:
        return f"See `csi-provisioner explain pvc/{claim.metadata.name} -n {claim.metadata.namespace}`."


def stopping(pods: Iterable[Pod]) -> list[Pod]:
    """Leaves out those that have no node, and those that do not exist yet."""
    return [pod for pod in pods if pod.metadata.uid and must_stop(pod)]


def _alone(pod: Pod) -> Pod:
    """A replica that has been scaled away neither minds the others nor takes their place."""
    spec = replace(pod.spec, affinity=Affinity(pod.spec.affinity.node_affinity), topology_spread_constraints=())
    return Pod(replace(pod.metadata, labels={}), spec)


def _volumes_of(record: Record) -> Iterator[str]:
    for member in record.members:
        yield member.name
        if member.incoming:
            yield member.incoming["metadata"]["name"]
