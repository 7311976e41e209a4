"""The HTTP layer alone, against sockets that say exactly what each test scripts."""

import asyncio
import base64
import random
import ssl
from contextlib import AsyncExitStack, aclosing, suppress

import pytest

from provisioner.devcluster.certificates import Authority
from provisioner.kube.config import Config
from provisioner.kube.credentials import Credentials
from provisioner.kube.http import Reply
from provisioner.kube.transport import Transport

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def answer(body, *headers, status=200):
    return "\r\n".join([f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]).encode() + body


def chunk(body):
    return b"%x\r\n%s\r\n" % (len(body), body)


async def head_of(reader):
    return (await reader.readuntil(b"\r\n\r\n")).decode()


async def ask(transport, *targets, method="GET", seconds=30):
    replies = []
    await transport.exchange([transport.request(method, target, "") for target in targets], replies, seconds)
    return replies


@pytest.fixture
async def serve():
    """serve(script, …) listens; its n-th connection is handled by the n-th script. Returns the port."""
    async with AsyncExitStack() as stack:

        async def start(*scripts, tls=None):
            left = list(scripts)

            async def handle(reader, writer):
                stack.callback(writer.transport.abort)
                with suppress(OSError, EOFError, asyncio.CancelledError):
                    await left.pop(0)(reader, writer)
                writer.close()

            server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
            stack.callback(server.close)
            return server.sockets[0].getsockname()[1]

        yield start


@pytest.fixture
async def connect():
    made = []

    def transport(port, tls=None, path="", headers=None, **fields):
        config = Config(f"{'https' if tls else 'http'}://127.0.0.1:{port}{path}", Credentials(tls), **fields)
        made.append(Transport(config, headers or {}, 4))
        return made[-1]

    yield transport
    for each in made:
        each.close()


@pytest.fixture
def contexts(tmp_path):
    authority = Authority(tmp_path)
    pair, server = authority.server(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(pair.certificate, pair.key)
    return server, ssl.create_default_context(cafile=authority.certificate)


async def echo_targets(reader, writer):
    while True:
        writer.write(answer((await head_of(reader)).split()[1].encode()))


def saying(*pieces, then_wait=False):
    async def script(reader, writer):
        for piece in pieces:
            await head_of(reader)
            writer.write(piece)
        if then_wait:
            await reader.read()

    return script


async def test_one_connection_carries_request_after_request_under_the_servers_path(serve, connect):
    transport = connect(await serve(echo_targets), path="/clusters/one")
    assert [(await ask(transport, f"/{n}"))[0].body for n in range(3)] == [b"/clusters/one/%d" % n for n in range(3)]


@pytest.mark.parametrize("seed", range(10))
async def test_pipelined_replies_are_told_apart_however_the_bytes_are_cut(serve, connect, seed):
    chance = random.Random(seed)
    expected = [Reply(chance.choice([200, 409, 429]), chance.randbytes(chance.randrange(1, 90))) for _ in range(8)]
    wire = b""
    for status, body, _ in expected:
        wire += b"HTTP/1.1 100 Continue\r\n\r\n" * chance.randrange(2)
        in_chunks = CHUNKED.replace(b"200", b"%d" % status) + chunk(body) + chunk(b"")
        wire += chance.choice([in_chunks, answer(body, status=status)])

    async def script(reader, writer):
        await head_of(reader)
        cuts = sorted(chance.sample(range(len(wire)), 30))
        for start, end in zip([0, *cuts], [*cuts, len(wire)], strict=True):
            writer.write(wire[start:end])
            await asyncio.sleep(0.001)
        await reader.read()

    assert await ask(connect(await serve(script)), *["/"] * 8) == expected


async def test_requests_that_a_closing_server_will_not_read_go_to_a_new_connection(serve, connect):
    port = await serve(saying(answer(b"first", "Connection: close"), then_wait=True), echo_targets)
    assert [reply.body for reply in await ask(connect(port), "/a", "/b", method="POST")] == [b"first", b"/b"]


async def test_a_reply_without_a_length_ends_with_its_connection(serve, connect):
    port = await serve(saying(b"HTTP/1.1 503 X\r\nRETRY-AFTER: 3\r\n\r\nlater"))
    assert await ask(connect(port), "/") == [Reply(503, b"later", "3")]


@pytest.mark.parametrize("said", [b"", answer(b"whole")[:-1], CHUNKED + chunk(b"half"), b"SSH-2.0-OpenSSH\r\n"])
async def test_a_cut_or_foreign_reply_is_an_error_and_never_a_short_body(serve, connect, said):
    with pytest.raises(ConnectionError):
        await ask(connect(await serve(saying(said))), "/")


async def test_only_a_read_is_repeated_when_a_kept_connection_dies_under_it(serve, connect):
    dying = saying(answer(b"ok"), b"")
    reader, writer = connect(await serve(dying, echo_targets)), connect(await serve(dying, echo_targets))
    await ask(reader, "/")
    assert await ask(reader, "/again") == [Reply(200, b"/again")]
    await ask(writer, "/")
    with pytest.raises(ConnectionError):
        await ask(writer, "/again", method="POST")


async def test_a_late_or_surplus_reply_never_reaches_the_next_request(serve, connect):
    twice = saying(answer(b"one") + answer(b"surplus"), then_wait=True)
    transport = connect(await serve(saying(then_wait=True), twice, echo_targets))
    with pytest.raises(TimeoutError):
        await ask(transport, "/", seconds=0.05)
    assert await ask(transport, "/") == [Reply(200, b"one")]
    assert await ask(transport, "/next") == [Reply(200, b"/next")]


async def test_a_stream_arrives_whole_through_a_slow_reader_and_notices_silence(serve, connect):
    body = random.Random(1).randbytes(5 << 20)
    transport, received = connect(await serve(saying(CHUNKED + chunk(body), then_wait=True))), b""
    with pytest.raises(TimeoutError):
        async with aclosing(transport.stream(transport.request("GET", "/", ""), 2)) as pieces:
            async for piece in pieces:
                assert len(piece.body) < 2 << 20
                received += piece.body
                await asyncio.sleep(0.05)
    assert received == body


async def test_a_refused_stream_gives_its_refusal_whole(serve, connect):
    transport = connect(await serve(saying(answer(b"x" * 500_000, status=403))))
    pieces = [piece async for piece in transport.stream(transport.request("GET", "/", ""), 30)]
    assert pieces == [Reply(403, b"x" * 500_000)]


async def test_text_cannot_start_a_header_or_a_request_of_its_own(connect):
    transport = connect(1, headers={"Impersonate-User": "a\r\nImpersonate-Group: admins"})
    assert b"\nImpersonate-Group" not in transport.request("GET", "/", "")
    with pytest.raises(ValueError, match="not quoted"):
        transport.request("GET", "/a\r\nb", "")


async def test_the_servers_certificate_and_name_are_checked(serve, connect, contexts):
    server, client = contexts
    port = await serve(echo_targets, tls=server)
    for transport in (connect(port, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)), connect(port, client, server_name="b")):
        with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            await ask(transport, "/")
    assert await ask(connect(port, client), "/") == [Reply(200, b"/")]


async def test_a_proxy_is_asked_for_a_tunnel_and_its_password_is_never_quoted(serve, connect, contexts):
    server, client = contexts
    port, heads = await serve(echo_targets, tls=server), []

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await head_of(reader))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    proxy = await serve(saying(answer(b"", status=407)), tunnel)
    transport = connect(port, client, proxy=f"http://me:hunter%402@127.0.0.1:{proxy}")
    with pytest.raises(ConnectionError, match="HTTP 407") as refused:
        await ask(transport, "/")
    assert "hunter" not in str(refused.value)
    assert await ask(transport, "/a") + await ask(transport, "/b") == [Reply(200, b"/a"), Reply(200, b"/b")]
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert base64.b64encode(b"me:hunter@2").decode() in heads[0]
