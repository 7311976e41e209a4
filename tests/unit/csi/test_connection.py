"""The connection and the pager, against real gRPC sockets."""

import asyncio
import errno
import socket
from contextlib import AsyncExitStack

import grpc
import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver, ReadOnlyDriver
from provisioner.csi.errors import CallFailed
from provisioner.csi.listing import list_volumes
from provisioner.errors import UsageError


class Scripted(grpc.GenericRpcHandler):
    """Says who it is, and passes every other call to `script`."""

    def __init__(self, script):
        self.script = script

    def service(self, details):
        method = details.method.rpartition("/")[2]

        async def answer(request, context):
            if method == "GetPluginInfo":
                return pb.GetPluginInfoResponse(name="scripted").SerializeToString()
            if method == "Probe" or method.endswith("Capabilities"):
                return b""
            return await self.script(request, context)

        return grpc.unary_unary_rpc_method_handler(answer)


@pytest.fixture
async def connect(tmp_path_factory):
    path = tmp_path_factory.mktemp("csi") / "socket"
    async with AsyncExitStack() as stack:

        async def start(script, build=lambda address: Driver(address, 30, fence=None), options=()):
            server = grpc.aio.server(handlers=[Scripted(script)], options=options)
            server.add_insecure_port(f"unix:{path}")
            await server.start()
            stack.push_async_callback(server.stop, 0)
            driver = await stack.enter_async_context(build(str(path)))
            await driver.connect()
            return driver

        yield start


async def failure_of(driver):
    with pytest.raises(CallFailed) as raised:
        await driver.call("CreateVolume", b"", pb.CreateVolumeResponse)
    return raised.value


def replying(data):
    async def script(request, context):
        return data

    return script


async def never(request, context):
    await asyncio.Future()


@pytest.mark.parametrize(
    ("code", "detail", "final"),
    [
        ("RESOURCE_EXHAUSTED", "the pool is full", True),
        ("INTERNAL", "the back end said: Received RST_STREAM with error code 2", True),
        ("ABORTED", "an operation is pending", False),
        ("DEADLINE_EXCEEDED", "context deadline exceeded", False),
    ],
)
async def test_a_status_from_the_driver_counts_as_its_answer(connect, code, detail, final):
    failure = await failure_of(await connect(lambda _, context: context.abort(grpc.StatusCode[code], detail)))
    assert (failure.code, failure.answered, failure.final) == (code, True, final)


@pytest.mark.parametrize(
    ("script", "timeout", "options"),
    [
        pytest.param(replying(b"\xff\xff"), 30, (), id="not decodable"),
        pytest.param(replying(bytes(65 << 20)), 30, (), id="too large for us"),
        pytest.param(replying(bytes(2000)), 30, [("grpc.max_send_message_length", 1000)], id="too large to send"),
        pytest.param(never, 0.3, (), id="too late"),
    ],
)
async def test_a_status_made_on_the_way_is_an_unknown_outcome(connect, script, timeout, options):
    failure = await failure_of(await connect(script, lambda path: Driver(path, timeout, fence=None), options))
    assert (failure.sent, failure.answered, failure.final) == (True, False, False), failure


@pytest.mark.parametrize("error_code", [2, 8, 11, 12, None], ids=["internal", "cancel", "calm", "security", "hang-up"])
async def test_a_broken_stream_is_an_unknown_outcome(connect, tmp_path_factory, error_code):
    """A relay resets the stream that carries CreateVolume, or hangs up."""
    path = tmp_path_factory.mktemp("relay") / "socket"
    addresses, relays = [], []

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_unix_connection(addresses[0])
        copying = asyncio.create_task(copy(far_reader, writer))
        while b"CreateVolume" not in (data := await reader.read(4096)):
            far_writer.write(data)
        if error_code is not None:
            fifth_stream = 9  # Four calls identify the driver, and a client's streams have odd numbers.
            writer.write(b"\0\0\4\3\0" + fifth_stream.to_bytes(4) + error_code.to_bytes(4))
        copying.cancel()
        writer.close()
        far_writer.close()

    def through_relay(address):
        addresses.append(address)
        return Driver(str(path), 30, fence=None)

    async with await asyncio.start_unix_server(relay, path):
        failure = await failure_of(await connect(never, through_relay))
        await relays[0]
    assert (failure.sent, failure.answered, failure.final) == (True, False, False), failure


async def test_neither_a_fenced_nor_a_read_only_connection_sends_a_change(connect):
    calls = []

    async def script(request, context):
        calls.append(request)
        return b""

    def fence():
        raise PermissionError

    reader = await connect(script, ReadOnlyDriver)
    with pytest.raises(RuntimeError, match="read-only"):
        await reader.call("DeleteVolume", b"delete", pb.DeleteVolumeResponse)
    async with Driver(reader.address, fence=fence) as fenced:
        await fenced.connect()
        with pytest.raises(PermissionError):
            await fenced.call("DeleteVolume", b"delete", pb.DeleteVolumeResponse)
    await reader.call("GetCapacity", b"read", pb.GetCapacityResponse)
    assert calls == [b"read"]


async def test_a_socket_that_stays_closed_to_us_ends_the_wait(tmp_path_factory, monkeypatch):
    def denied(*_):  # The tests may run as root, whom no file mode stops.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(socket.socket, "connect", denied)
    async with Driver(str(tmp_path_factory.mktemp("csi") / "socket"), fence=None, denied_seconds=0) as driver:
        with pytest.raises(UsageError, match=r"Cannot open the driver's socket .*securityContext"):
            await driver.connect()


def pages(*script):
    """Each call gets the next of these: a page as (ids, next token), or a status."""
    left = list(script)

    async def answer(request, context):
        answer.tokens.append(pb.ListVolumesRequest.FromString(request).starting_token)
        step = left.pop(0)
        if isinstance(step, str):
            await context.abort(grpc.StatusCode[step], "no")
        entries = [{"volume": {"volume_id": name}} for name in step[0]]
        return pb.ListVolumesResponse(entries=entries, next_token=step[1]).SerializeToString()

    answer.tokens = []
    return answer


async def test_a_list_starts_again_when_its_token_expires_and_names_each_volume_once(connect):
    script = pages(("xa", "1"), "ABORTED", ("ab", "1"), ("bc", ""))
    assert [volume.volume_id for volume in await list_volumes(await connect(script))] == ["a", "b", "c"]
    assert script.tokens == ["", "1", "", "1"]


async def test_each_page_is_handed_over_as_it_arrives(connect):
    seen = []
    await list_volumes(await connect(pages(("a", "1"), ("bc", ""))), seen.append)
    assert [[volume.volume_id for volume in page] for page in seen] == [["a"], ["b", "c"]]


@pytest.mark.parametrize(
    ("script", "text"), [(["ABORTED"] * 3, "ABORTED"), ([("a", "1"), ("b", "2"), ("a", "1")], "same page")]
)
async def test_a_list_that_cannot_end_is_an_error(connect, script, text):
    with pytest.raises(CallFailed, match=text):
        await list_volumes(await connect(pages(*script)))
