"""Builders of objects for the tests of explain, plan and doctor, and a seeded maker of random clusters."""

import random
from datetime import UTC, datetime

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, DRIVER_ZONE, HOSTNAME, ZONE, named

BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
# Many scenes are built when the tests are collected, and would age until their turn. conftest.py stops the clock here.
NOW = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


def expression(key, *values, operator="In"):
    return {"key": key, "operator": operator, **({"values": list(values)} if values else {})}


def in_place(key, *values):
    return {"nodeSelectorTerms": [{"matchExpressions": [expression(key, *values)]}]}


def term(labels, key=ZONE, **fields):
    return {"labelSelector": {"matchLabels": labels}, "topologyKey": key, **fields}


def volume(name, where=None, labels=None, driver=DRIVER, size="1Gi", phase=None, **spec):
    spec = {"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"], **spec}
    spec |= {"csi": {"driver": driver, "volumeHandle": f"disk-{name}"}} if driver else {}
    spec |= {"nodeAffinity": {"required": where}} if where else {}
    status = {"status": {"phase": phase}} if phase else {}
    return named("PersistentVolume", name, metadata={"labels": labels or {}}, spec=spec, **status)


def bound(name, where=None, labels=None, namespace=APPS, **spec):
    """A claim and its PV `pv-<name>`."""
    done = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    modes = {"accessModes": spec["accessModes"]} if "accessModes" in spec else {}
    claim = objects.claim(name, "", volumeName=f"pv-{name}", namespace=namespace, metadata=done, **modes)
    pv = volume(f"pv-{name}", where, labels, phase="Bound", claimRef={"namespace": namespace, "name": name}, **spec)
    return [claim | {"status": {"phase": "Bound"}}, pv]


def attachment(volume_name, node, **status):
    spec = {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume_name}}
    return named("VolumeAttachment", f"{volume_name}-on-{node}", spec=spec, **({"status": status} if status else {}))


def capacity(name, class_name, labels, size, **fields):
    topology = {} if labels is None else {"nodeTopology": {"matchLabels": labels}}
    return named("CSIStorageCapacity", name, APPS, storageClassName=class_name, capacity=size, **topology, **fields)


def deployment(name, replicas, claims=(), **pod_spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": objects.pod(name, claims, **pod_spec)["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return named("Deployment", name, APPS, spec=spec)


def controller(*args, name="controller", env=(), account="provisioner", user=1000):
    """A driver's Deployment with the Go sidecar in it."""
    image = "registry.example/sig-storage/csi-provisioner:v5.2.0"
    sidecar = {"name": "provisioner", "image": image, "args": list(args), "env": list(env)}
    sidecar["securityContext"] = {"runAsUser": user}
    made = deployment(name, 1, serviceAccountName=account, containers=[{"name": "driver", "image": "driver"}, sidecar])
    return made | {"metadata": {"name": name, "namespace": objects.CSI}}


class RandomCluster:
    """`objects` are the cluster, and `probes` pods to be placed in it. Every node has the driver."""

    NAMESPACES = (APPS, "blue", "green")
    KEYS = (ZONE, ZONE, HOSTNAME, "rack")

    def __init__(self, seed, probes):
        self.random = random.Random(seed)
        self.nodes = [f"n{number}" for number in range(self.random.randint(3, 9))]
        self.objects = [obj for name in self.nodes for obj in self._node(name)]
        self.objects += [
            named("Namespace", name, metadata={"labels": self._some(team="xy")}) for name in ("blue", "green")
        ]
        self._storage()
        self.objects += [self._resident(f"r{number}") for number in range(self.random.randint(2, 14))]
        self._limit_volumes()
        self.probes = [self._probe(f"p{number}") for number in range(probes)]

    def _chance(self, share):
        return self.random.random() < share

    def _some(self, share=0.8, **choices):
        return {key: self.random.choice(values) for key, values in choices.items() if self._chance(share)}

    def _several(self, make, most=2):
        return [make() for _ in range(1 if self._chance(0.7) else most)]

    def _node(self, name):
        zone = self.random.choice("abc")
        labels = {DRIVER_ZONE: zone, **self._some(0.9, **{ZONE: zone}), **self._some(0.15, **{BETA_ZONE: "abc"})}
        labels |= self._some(rack=["1", "2", "3", ""], disk=["ssd", "hdd"])
        effects = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
        taints = [
            {"key": key, "effect": self.random.choice(effects), **self._some(value="uv")}
            for key in ("gpu", "spot")
            if self._chance(0.12)
        ]
        return objects.node(name, labels, [DRIVER_ZONE], taints=taints, unschedulable=self._chance(0.1))

    def _expression(self, choices, numbers=False):
        key = self.random.choice(list(choices))
        if numbers and key == "rack" and self._chance(0.4):
            return expression(key, self.random.choice("123"), operator=self.random.choice(["Gt", "Lt"]))
        operator = self.random.choice(["In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = self.random.sample(choices[key], self.random.randint(1, 2)) if "In" in operator else []
        return expression(key, *values, operator=operator)

    def _node_selector(self):
        choices = {ZONE: "abc", "rack": "123", "disk": ["ssd", "hdd"], HOSTNAME: self.nodes}

        def one():
            name = expression(
                "metadata.name", self.random.choice(self.nodes), operator=self.random.choice(["In", "NotIn"])
            )
            fields = {"matchFields": [name]} if self._chance(0.15) else {}
            labels = {"matchExpressions": self._several(lambda: self._expression(choices, numbers=True))}
            return fields | ({} if fields and self._chance(0.5) else labels)

        return {"nodeSelectorTerms": self._several(one)}

    def _selector(self):
        if self._chance(0.12):
            return self.random.choice([{}, {"labelSelector": {}}])
        if self._chance(0.7):
            return {"labelSelector": {"matchLabels": {"app": self.random.choice("wxy")}}}
        return {
            "labelSelector": {"matchExpressions": self._several(lambda: self._expression({"app": "wxy", "tier": "fb"}))}
        }

    def _term(self):
        made = {"topologyKey": self.random.choice(self.KEYS), **self._selector()}
        if self._chance(0.2):
            made["namespaces"] = self.random.sample(self.NAMESPACES, self.random.randint(1, 2))
        if self._chance(0.25):
            by = [{}, {"team": "x"}, {"team": "y"}, {"kubernetes.io/metadata.name": "blue"}]
            made["namespaceSelector"] = {"matchLabels": self.random.choice(by)}
        if "labelSelector" in made and self._chance(0.2):
            made[self.random.choice(["matchLabelKeys", "mismatchLabelKeys"])] = ["version"]
        return made

    def _spread(self, key):
        policies = self._some(0.4, nodeAffinityPolicy=["Honor", "Ignore"], nodeTaintsPolicy=["Honor", "Ignore"])
        made = {"topologyKey": key, "maxSkew": self.random.choice([1, 1, 2]), **self._selector(), **policies}
        if "labelSelector" in made and self._chance(0.25):
            made["matchLabelKeys"] = ["version"]
        if self._chance(0.1):
            return made | {"whenUnsatisfiable": "ScheduleAnyway"}
        return made | {"whenUnsatisfiable": "DoNotSchedule", **self._some(0.3, minDomains=[2, 3, 5])}

    def _pod(self, name, claims=(), **spec):
        labels = self._some(0.85, app="wxy", tier="fb", version="12")
        namespace = APPS if claims or self._chance(0.7) else self.random.choice(self.NAMESPACES)
        return objects.pod(name, claims, labels=labels, namespace=namespace, **spec)

    def _resident(self, name):
        affinity = {"podAntiAffinity": {REQUIRED: self._several(self._term)}} if self._chance(0.15) else {}
        claims = ["solo"] if self._chance(0.08) else []
        pod = self._pod(name, claims, nodeName=self.random.choice([*self.nodes, "gone"]), affinity=affinity)
        if self._chance(0.15):
            pod["metadata"] |= {"deletionTimestamp": "2025-01-01T00:00:00Z", "finalizers": ["example.com/hold"]}
        return pod | ({"status": {"phase": self.random.choice(["Succeeded", "Failed"])}} if self._chance(0.1) else {})

    def _storage(self):
        def allowed():
            return self._some(0.7, **{ZONE: [["a"], ["a", "b"], ["c", "d"]]}, rack=[["1", "2"]]) or {
                BETA_ZONE: ["a", "b"]
            }

        def where():
            return self.random.choice(
                [
                    in_place(ZONE, self.random.choice("abc")),
                    in_place(HOSTNAME, self.random.choice(self.nodes)),
                    self._node_selector(),
                ]
            )

        made = [
            objects.storage_class("any"),
            objects.storage_class("few", allowed={repr(one): one for one in self._several(allowed)}.values()),
            objects.storage_class("now", immediate=True),
            objects.storage_class("local", "kubernetes.io/no-provisioner"),
            named("CSIDriver", DRIVER, spec={"storageCapacity": self._chance(0.5)}),
            *bound("solo", accessModes=["ReadWriteOncePod"]),
        ]
        for number in range(8):
            place = self.random.choice([None, {}, *({DRIVER_ZONE: zone} for zone in "aabbcc")])
            most = self._some(0.3, maximumVolumeSize=["1Gi", "4Gi"])
            made.append(capacity(f"c{number}", self.random.choice(["any", "few"]), place, f"{number % 4}Gi", **most))
        for number in range(4):
            labels = self._some(0.3, **dict.fromkeys((ZONE, BETA_ZONE), ("a", "b", "a__c")))
            made += bound(f"b{number}", where() if self._chance(0.7) else None, labels)
        reserved = set()
        for number in range(10):
            spec = self._some(0.12, volumeMode=["Block"], accessModes=[["ReadWriteMany"]])
            spec |= self._some(0.15, claimRef=[{"namespace": APPS, "name": f"w{n}"} for n in range(8)])
            # Between two PVs that are reserved for one claim, the scheduler chooses by chance.
            if (owner := spec.get("claimRef", {}).get("name")) in reserved:
                del spec["claimRef"]
            elif owner:
                reserved.add(owner)
            spec["storageClassName"] = self.random.choice(["local", "local", "local", "few"])
            phase = "Available" if self._chance(0.9) else "Released"
            # Sizes differ, since the scheduler breaks a tie between PVs by chance.
            size = f"{1000 + 300 * number}Mi"
            made.append(volume(f"free{number}", where(), self._some(kind="pq"), size=size, phase=phase, **spec))
        for number in range(8):
            class_name = self.random.choice(["any", "few", "local"])
            node = self.random.choice(self.nodes) if self._chance(0.15) else None
            picky = self._some(0.3 if class_name == "local" else 0, selector=[{"matchLabels": {"kind": "p"}}])
            made.append(objects.claim(f"w{number}", class_name, size=f"{900 + 250 * number}Mi", node=node, **picky))
        self.objects += [*made, objects.claim("unbound", "now"), objects.claim("classless", "missing")]

    def _limit_volumes(self):
        """Gives most nodes room for only a few volumes, some of which pods and VolumeAttachments take."""
        for obj in self.objects:
            if obj["kind"] == "CSINode" and self._chance(0.7):
                obj["spec"]["drivers"][0]["allocatable"] = {"count": self.random.randint(0, 3)}
        claims = [*(f"b{n}" for n in range(4)), *(f"w{n}" for n in range(8)), "unbound", "classless", "no"]
        for number in range(self.random.randint(2, 6)):
            used = self.random.sample(claims, self.random.randint(1, 2))
            pod = self._pod(f"holder{number}", used, nodeName=self.random.choice(self.nodes))
            self.objects.append(pod | ({"status": {"phase": "Succeeded"}} if self._chance(0.15) else {}))
        for number in range(self.random.randint(0, 4)):
            self.objects.append(attachment(f"pv-b{number}", self.random.choice(self.nodes)))

    def _probe(self, name):
        affinity, spec, claims = {}, {}, []
        if self._chance(0.2):
            spec["nodeSelector"] = self._some(0.6, disk=["ssd", "hdd"], **{ZONE: "abc"})
        if self._chance(0.25):
            affinity["nodeAffinity"] = {REQUIRED: self._node_selector()}
        for side in ("podAffinity", "podAntiAffinity"):
            if self._chance(0.25):
                affinity[side] = {REQUIRED: self._several(self._term)}
        if self._chance(0.35):
            keys = dict.fromkeys(self._several(lambda: self.random.choice(self.KEYS)))
            spec["topologySpreadConstraints"] = [self._spread(key) for key in keys]
        if self._chance(0.4):
            spec["tolerations"] = self._several(self._toleration)
        if self._chance(0.45):
            usable = [*(f"b{n}" for n in range(4)), *(f"w{n}" for n in range(8))] * 3
            claims = sorted(
                set(self._several(lambda: self.random.choice([*usable, "solo", "unbound", "classless", "no"])))
            )
        pod = self._pod(name, claims, affinity=affinity, **spec)
        if self._chance(0.1):
            self._add_ephemeral(pod)
        return pod

    def _add_ephemeral(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        class_name, size = self.random.choice(["any", "few", "local", "now"]), self.random.choice(["777Mi", "2999Mi"])
        claim = objects.claim(f"{name}-tmp", class_name, size=size, namespace=namespace)
        pod["spec"]["volumes"].append({"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": claim["spec"]}}})
        if self._chance(0.2):
            claim["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": "other", "uid": "1"}]
            self.objects.append(claim)

    def _toleration(self):
        key = self.random.choice(["gpu", "spot", "node.kubernetes.io/unschedulable", ""])
        how = {"operator": "Exists"} if not key or self._chance(0.5) else self._some(value="uv")
        return {"key": key, **how, **self._some(0.4, effect=["NoSchedule", "NoExecute"])}


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def stored(obj, age=0, phase=None, status=None, **metadata):
    """The object as an API server would return it, `age` seconds after it was created."""
    own = {"uid": f"uid-{obj['metadata']['name']}", "creationTimestamp": ago(age)}
    status = obj.get("status", {}) | ({"phase": phase} if phase else {}) | (status or {})
    return obj | {"metadata": obj["metadata"] | own | metadata, "status": status}


def warning(obj, reason, message):
    meta = obj["metadata"]
    about = {"kind": obj["kind"], **{key: meta[key] for key in ("name", "namespace", "uid") if key in meta}}
    fields = {"type": "Warning", "reason": reason, "message": message, "involvedObject": about}
    return named("Event", f"{meta['name']}.{reason}", meta.get("namespace", "default"), **fields)


def lease(age, name="mock-csi-example-com", namespace=objects.CSI):
    spec = {"holderIdentity": "someone", "leaseDurationSeconds": 15, "renewTime": ago(age)}
    return named("Lease", name, namespace, spec=spec)
