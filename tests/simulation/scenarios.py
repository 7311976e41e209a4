"""For unit tests that stage one exact order of events in the simulation's world."""

import asyncio
import functools
import inspect
import json

from prometheus_client import REGISTRY

from provisioner.csi.errors import CallFailed
from tests.simulation.history import play
from tests.simulation.store import Refused


def simulated(test):
    """Runs an async test as a history, whose invariants must hold too."""

    def run(**fixtures):
        assert play(functools.partial(test, **fixtures)) is None

    run.__name__ = test.__name__
    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return run


def metric(name, /, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


def provisioned(class_name):
    return metric("controller_persistentvolumeclaim_provision_total", **{"class": class_name, "source": ""})


def messages(world, reason, claim=None):
    events = [json.loads(body) for body in world.events]
    found = [event for event in events if event.get("reason") == reason]
    return [
        event["message"] for event in found if not claim or event["involvedObject"]["uid"] == claim["metadata"]["uid"]
    ]


def script(backend, *steps):
    """The next CreateVolume calls each make the disk or not, and fail with a code. The last step lasts until cleared.

    Returns the list of all requests, and the list of the steps that are left.
    """
    requests, steps, receive = [], list(steps), backend.receive

    def scripted(method, request):
        if method != "CreateVolume":
            return receive(method, request)
        requests.append(request)
        if not steps:
            return receive(method, request)
        makes_disk, code = steps.pop(0) if len(steps) > 1 else steps[0]
        if makes_disk:
            receive(method, request)
        reply = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(1, reply.set_result, CallFailed(method, code, "scripted"))
        return reply

    backend.receive = scripted
    return requests, steps


def record_calls(backend):
    """Returns the list of the methods of all calls from now on."""
    methods, receive = [], backend.receive

    def recording(method, request):
        methods.append(method)
        return receive(method, request)

    backend.receive = recording
    return methods


def fail_deletions(backend):
    """Each DeleteVolume fails, and its request is added to the list that is returned, until `del backend.receive`."""
    requests, receive = [], backend.receive

    def failing(method, request):
        if method != "DeleteVolume":
            return receive(method, request)
        requests.append(request)
        reply = asyncio.get_running_loop().create_future()
        reply.set_result(CallFailed(method, "INTERNAL", "scripted"))
        return reply

    backend.receive = failing
    return requests


def refuse_writes(world, plural, status):
    """Until `world.store.admission` is cleared."""

    def refuse(written, *_):
        if written == plural:
            raise Refused(status, "refused by the test")

    world.store.admission.append(refuse)
