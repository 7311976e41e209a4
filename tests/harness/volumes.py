"""The usual steps of a test about a claim and its PV."""

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.waiting import eventually


def handed_claim(name, class_name, node=None, driver=objects.DRIVER, **options):
    """A claim as the scheduler and the PV controller leave it for the driver, for tests that run neither."""
    return objects.claim(name, class_name, node=node, driver=driver, **options)


def volume_of(api, claim):
    """The PV made for this stored claim, whatever its name, or None."""
    uid = claim["metadata"]["uid"]
    return next((pv for pv in api.list("PersistentVolume") if pv["spec"].get("claimRef", {}).get("uid") == uid), None)


def wait_for_volume(api, claim, timeout=30):
    return eventually(lambda: volume_of(api, claim), timeout, f"a PV for claim {claim['metadata']['name']}")


def set_phase(api, pv, phase):
    return api.patch("PersistentVolume", pv["metadata"]["name"], {"status": {"phase": phase}}, subresource="status")


def bind(api, claim, pv):
    """Do what the PV controller would do with a new PV. Returns the claim."""
    kind, name, namespace = identity(claim)
    set_phase(api, pv, "Bound")
    api.patch(kind, name, {"spec": {"volumeName": pv["metadata"]["name"]}}, namespace)
    status = {"phase": "Bound", "capacity": pv["spec"]["capacity"], "accessModes": pv["spec"]["accessModes"]}
    return api.patch(kind, name, {"status": status}, namespace, subresource="status")


def release(api, claim, pv):
    """Delete the claim, and mark its PV as the PV controller would."""
    api.delete(*identity(claim))
    set_phase(api, pv, "Released")


def wait_for_event(api, obj, reason, containing="", timeout=30):
    """The latest event about the object with this reason and with this text in its message."""

    def check():
        seen = api.events(obj)
        matching = [event for event in seen if event["reason"] == reason and containing in event["message"]]
        assert matching, [(event["reason"], event["message"]) for event in seen]
        return matching[-1]

    return eventually(check, timeout, f"a {reason} event with {containing!r}")
