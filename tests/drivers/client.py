"""A plain CSI client: `client.CreateVolume(name=...)` sends that request over the socket."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from provisioner.csi import csi_pb2 as csi

GIB = 1 << 30
ONE_NODE = {"mount": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}
MANY_NODES = {"mount": {}, "access_mode": {"mode": "MULTI_NODE_MULTI_WRITER"}}
SERVICE_OF = {
    method: service.full_name
    for service in csi.DESCRIPTOR.services_by_name.values()
    for method in service.methods_by_name
}


class Client:
    def __init__(self, socket):
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        self.channel = grpc.insecure_channel(f"unix:{socket}", options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def __getattr__(self, method):
        return lambda **fields: self.begin(method, **fields).result()

    def begin(self, method, **fields):
        request, response = getattr(csi, f"{method}Request"), getattr(csi, f"{method}Response")
        call = self.channel.unary_unary(
            f"/{SERVICE_OF[method]}/{method}", request.SerializeToString, response.FromString
        )
        return call.future(request(**fields), timeout=30, wait_for_ready=True)

    def create(self, name="disk", size=GIB, requisite=(), preferred=(), **fields):
        if requisite or preferred:
            fields["accessibility_requirements"] = {
                "requisite": [{"segments": segment} for segment in requisite],
                "preferred": [{"segments": segment} for segment in preferred],
            }
        defaults = {"capacity_range": {"required_bytes": size}, "volume_capabilities": [ONE_NODE]}
        return self.CreateVolume(name=name, **defaults | fields).volume

    def snapshot(self, volume, name="snap", **fields):
        return self.CreateSnapshot(name=name, source_volume_id=volume.volume_id, **fields).snapshot

    def attach(self, volume, node, capability=ONE_NODE, **fields):
        return self.ControllerPublishVolume(
            volume_id=volume.volume_id, node_id=node, volume_capability=capability, **fields
        )

    def volume_ids(self):
        return [entry.volume.volume_id for entry in self.ListVolumes().entries]


def segments(volume):
    return [dict(place.segments) for place in volume.accessible_topology]


def from_snapshot(snapshot_id):
    return {"snapshot": {"snapshot_id": snapshot_id}}


@contextmanager
def fails(code, saying=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert saying in caught.value.details()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(command, socket, *flags, env=None):
    """An installed driver command with a client. It must end cleanly on SIGTERM."""
    program = Path(sys.executable).with_name(command)
    process = subprocess.Popen([program, f"--endpoint=unix://{socket}", *flags], env=env)
    try:
        with Client(socket) as client:
            yield client
        process.terminate()
        assert process.wait(20) == 0
    finally:
        process.kill()
        process.wait()
