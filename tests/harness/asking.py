"""What the driver was asked for a claim, and what the claim was told."""

from provisioner.devcluster import objects
from tests.harness.volumes import handed_claim, wait_for_event


def requests_for(driver, claim):
    """The CreateVolume requests for a stored claim whose volume has the default name."""
    return [request for request in driver.calls("CreateVolume") if request.name == f"pvc-{claim['metadata']['uid']}"]


def places(topologies):
    return [dict(topology.segments) for topology in topologies]


def refusal(api, claim, containing=""):
    """The message of the claim's ProvisioningFailed warning with this text, once there is one."""
    event = wait_for_event(api, claim, "ProvisioningFailed", containing)
    assert event["type"] == "Warning"
    return event["message"]


def claim_with_class(api, name, node=None, driver=objects.DRIVER, **class_options):
    """A stored claim with a class of its own and of the same name, which is Immediate if there is no node."""
    api.create(objects.storage_class(name, driver, immediate=node is None, **class_options))
    return api.create(handed_claim(name, name, node, driver))


def replace_topology(by_class):
    """A driver's hook. For a class with the parameter `reply`, the volume's segments are `by_class[reply]`."""

    def hook(method, request, proceed):
        reply = proceed()
        if method == "CreateVolume" and "reply" in request.parameters:
            del reply.volume.accessible_topology[:]
            for segments in by_class[request.parameters["reply"]]:
                reply.volume.accessible_topology.add(segments=segments)
        return reply

    return hook
