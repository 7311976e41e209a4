"""The client against sockets that say exactly what each test scripts."""

import asyncio
import base64
import json
import socket
import ssl
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from provisioner.devcluster.certificates import Authority
from provisioner.kube.api.resources import LEASES, VOLUMES
from provisioner.kube.client import ACCESS_REVIEWS, Client, Json, ReadOnlyClient
from provisioner.kube.config import Config
from provisioner.kube.credentials import Credentials
from provisioner.kube.errors import Forbidden, NoAnswer, ServerError, TooManyRequests, Untrusted
from provisioner.kube.fairness import CURRENT_SHARE, Share
from provisioner.kube.tls import ClientTls, load_certificate

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LEASE = {"metadata": {"name": "a", "namespace": "b"}}


def answer(body=b"{}", *headers, status=200):
    return "\r\n".join([f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]).encode() + body


def chunk(body):
    return b"%x\r\n%s\r\n" % (len(body), body)


async def head_of(reader):
    """Reads one request, and returns its head."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    await reader.readexactly(int(head.partition("Content-Length: ")[2].partition("\r")[0] or 0))
    return head


async def echo(reader, writer):
    while True:
        writer.write(answer(json.dumps({"head": await head_of(reader)}).encode()))


def saying(*pieces, then_wait=False):
    async def script(reader, writer):
        for piece in pieces:
            await head_of(reader)
            writer.write(piece)
        if then_wait:
            await reader.read()

    return script


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """serve(script, …) listens, and returns the port. Its n-th connection gets the n-th script, or the last."""

    async def start(*scripts, tls=None):
        left = list(scripts)

        async def handle(reader, writer):
            stack.callback(writer.transport.abort)
            with suppress(OSError, EOFError, asyncio.CancelledError):
                await (left.pop(0) if len(left) > 1 else left[0])(reader, writer)
            writer.close()

        server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
        stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    return start


@pytest.fixture
def connect(stack):
    async def client(port, tls=None, path="", config=None, fence=None, host="127.0.0.1", **options):
        server = f"{'https' if tls else 'http'}://{host}:{port}{path}"
        config = Config(server, Credentials(tls or ClientTls(verify=False)), **config or {})
        return await stack.enter_async_context(Client(config, fence=fence, **options))

    return client


async def ask(client, name="a"):
    return await client.get(VOLUMES, Json, name)


async def test_a_request_keeps_the_servers_path_its_quoting_and_every_impersonated_group(serve, connect):
    groups = (("Impersonate-Group", "x"), ("Impersonate-Group", "y"))
    client = await connect(await serve(echo), path="/clusters/one", config={"impersonation": groups})
    head = (await ask(client, ".."))["head"]
    assert head.startswith("GET /clusters/one/api/v1/persistentvolumes/%2E%2E HTTP/1.1")
    assert "Impersonate-Group: x\r\nImpersonate-Group: y\r\n" in head


@pytest.mark.parametrize("said", [b"", answer(b"{} ")[:-1], CHUNKED + chunk(b"{}"), b"SSH-2.0-OpenSSH\r\n\r\n"])
async def test_a_cut_or_foreign_reply_is_an_error_and_never_a_short_body(serve, connect, said):
    with pytest.raises(NoAnswer):
        await ask(await connect(await serve(saying(said))))


@pytest.mark.parametrize(
    "headers", [["Set-Cookie: " + "x" * 9000], ['Warning: 299 - "no"'] * 130], ids=["long", "many"]
)
async def test_a_reply_may_have_headers_as_proxies_and_policies_add_them(serve, connect, headers):
    assert await ask(await connect(await serve(saying(answer(b'{"a": 1}', *headers))))) == {"a": 1}


def redirecting(location, status=307):
    return saying(answer(b"", f"Location: {location}", "Connection: close", status=status))


async def test_a_redirect_is_followed_and_the_token_goes_to_no_other_server(serve, stack):
    async def head_after_redirect_to(location):
        port = await serve(redirecting(location), echo)
        config = Config(f"http://127.0.0.1:{port}", Credentials(ClientTls(verify=False), "Bearer s3cret"))
        client = await stack.enter_async_context(Client(config))
        return (await client.update(LEASES, Json, LEASE))["head"]

    here = await head_after_redirect_to("/moved")
    assert here.startswith("PUT /moved ") and "s3cret" in here and "Content-Length: 0" not in here
    elsewhere = await head_after_redirect_to(f"http://127.0.0.1:{await serve(echo)}/moved")
    assert elsewhere.startswith("PUT /moved ") and "s3cret" not in elsewhere


async def test_a_write_that_a_redirect_turns_into_a_read_is_no_success(serve, connect):
    client = await connect(await serve(redirecting("/login", 302), echo))
    with pytest.raises(NoAnswer, match="turned the POST into a GET"):
        await client.create(LEASES, Json, LEASE, "b")


async def test_redirects_without_end_are_named(serve, connect):
    with pytest.raises(NoAnswer, match="redirects do not end"):
        await ask(await connect(await serve(redirecting("/again"))))


async def test_an_answer_from_a_server_without_tls_is_not_taken_for_the_api_servers(serve, connect, tmp_path):
    authority = Authority(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.server())
    port = await serve(redirecting(f"http://127.0.0.1:{await serve(echo)}/"), tls=tls)
    with pytest.raises(NoAnswer, match="without TLS"):
        await ask(await connect(port, ClientTls(authority.certificate)))


async def test_only_a_read_is_repeated_when_a_kept_connection_dies_under_it(serve, connect):
    async def used_once():
        client = await connect(await serve(saying(answer(), b""), echo))
        await ask(client)
        return client

    assert "head" in await ask(await used_once())
    with pytest.raises(NoAnswer):
        await (await used_once()).update(LEASES, Json, LEASE)
    with pytest.raises(NoAnswer):
        await (await used_once()).delete(LEASES, "a", "b")
    with pytest.raises(NoAnswer):
        await (await used_once()).create(LEASES, Json, LEASE, "b")


async def test_a_request_is_repeated_only_when_the_server_asks_and_the_fence_is_passed_each_time(serve, connect):
    busy, fenced = answer(b"later", "Retry-After: 0", status=429), []
    script = saying(busy, answer(b"", "Retry-After: 0", status=503), answer(), answer(status=500), *[busy] * 5)
    client = await connect(await serve(script), fence=lambda: fenced.append(1))
    await client.update(LEASES, Json, LEASE)
    assert len(fenced) == 3
    with pytest.raises(ServerError):
        await ask(client)
    with pytest.raises(TooManyRequests, match="later"):
        await ask(client)
    assert len(fenced) == 3


async def test_a_late_reply_never_reaches_the_next_request(serve, connect):
    client = await connect(await serve(saying(then_wait=True), echo), timeout=0.5)
    with pytest.raises(NoAnswer, match="no answer in time"):
        await ask(client)
    assert "/next" in (await ask(client, "next"))["head"]


async def test_slow_requests_of_several_zones_leave_a_connection_for_another(serve, connect):
    stuck = asyncio.Semaphore(0)

    async def script(reader, writer):
        if "/slow" in await head_of(reader):
            stuck.release()
            await reader.read()
        writer.write(answer())

    async def ask_as(group):
        CURRENT_SHARE.set(Share(group=group))
        return await ask(client, group)

    client = await connect(await serve(script), connections=4)
    slow = [asyncio.create_task(ask_as(f"slow-{zone}")) for zone in "abcdef" for _ in range(5)]
    for _ in range(4 + 5):  # The first zone takes all four, and each of the others a spare one.
        await stuck.acquire()
    assert await ask_as("other") == {}
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)


async def test_an_address_that_stays_silent_does_not_keep_the_next_from_being_tried(serve, connect, stack, monkeypatch):
    port = await serve(echo)
    silent = stack.enter_context(socket.create_server(("127.0.0.2", port), backlog=0))
    stack.enter_context(socket.create_connection(silent.getsockname()))  # With its backlog full, it answers no more.
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port)) for host in ("127.0.0.2", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses)
    assert "head" in await ask(await connect(port, host="api.test"))


async def test_a_page_that_is_too_large_is_asked_for_in_smaller_ones(serve, connect):
    objects = [{"n": number, "padding": "x" * 1000} for number in range(30)]

    async def script(reader, writer):
        while True:
            query = dict(parse_qsl(urlsplit((await head_of(reader)).split()[1]).query))
            start = int(query.get("continue", 0))
            end = start + int(query["limit"])
            page = {"metadata": {"continue": str(end) if end < len(objects) else ""}, "items": objects[start:end]}
            writer.write(answer(json.dumps(page).encode()))

    client = await connect(await serve(script), page_bytes=10_000)
    pages = [items async for items, _ in client.pages(VOLUMES, Json)]
    assert [item for page in pages for item in page] == objects
    assert max(map(len, pages)) < 10


async def test_a_watch_takes_long_lines_and_ends_quietly_when_it_goes_silent(serve, connect):
    line = json.dumps({"type": "ADDED", "object": {"text": "x" * (2 << 20)}}).encode() + b"\n"
    port = await serve(saying(CHUNKED + chunk(line[:9]) + chunk(line[9:]), then_wait=True))
    client = await connect(port, watch_silence=1)
    [change] = [change async for changes in client.watch(VOLUMES, Json, "1") for change in changes]
    assert len(change.object["text"]) == 2 << 20


async def test_a_watch_takes_its_lists_connection_and_outlives_a_requests_timeout(serve, connect):
    async def script(reader, writer):
        await head_of(reader)
        writer.write(answer(b'{"metadata": {}}'))
        await head_of(reader)
        writer.write(CHUNKED)
        await asyncio.sleep(1.2)
        writer.write(chunk(b'{"type": "ADDED", "object": {}}\n') + chunk(b""))

    client = await connect(await serve(script, saying(answer(status=403))), timeout=1)
    assert await client.list_all(VOLUMES, Json) == []
    assert [change.type async for changes in client.watch(VOLUMES, Json, "1") for change in changes] == ["ADDED"]


@pytest.mark.parametrize(("said", "error"), [(b"", NoAnswer), (answer(b"no", status=403), Forbidden)])
async def test_a_watch_that_does_not_open_is_an_error(serve, connect, said, error):
    client = await connect(await serve(saying(said, then_wait=True)), watch_silence=0.5)
    with pytest.raises(error):
        await anext(client.watch(VOLUMES, Json, "1"))


async def test_a_read_only_client_sends_no_write(serve):
    heads = []

    async def script(reader, writer):
        while True:
            heads.append(await head_of(reader))
            writer.write(answer(json.dumps(LEASE).encode()))

    config = Config(f"http://127.0.0.1:{await serve(script)}", Credentials(ClientTls(verify=False)))
    async with ReadOnlyClient(config) as client:
        for write in (
            client.create(LEASES, Json, LEASE, "b"),
            client.update(LEASES, Json, LEASE),
            client.edit(LEASES, "a", "b", lambda _: True),
            client.patch(LEASES, "a", {}, "b"),
            client.delete(LEASES, "a", "b"),
        ):
            with pytest.raises(RuntimeError, match="read-only"):
                await write
        await client.create(ACCESS_REVIEWS, Json, {})
    assert [head.split()[0] for head in heads] == ["GET", "POST"]


class Issued:
    """A certificate with none of the extensions that Python 3.13 demands by default, as older clusters have."""

    def __init__(self, name, issuer=None, key=None):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        signer, now = issuer or self, datetime.now(UTC)
        builder = x509.CertificateBuilder(
            signer.name, self.name, self.key.public_key(), 1, now - timedelta(1), now + timedelta(1)
        )
        if name == "api":
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("api")]), critical=False)
        else:
            builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=False)
        self.pem = builder.sign(signer.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def server(self):
        """The context of a server named `api`, whose certificate this one has signed."""
        leaf, context = Issued("api", self), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        load_certificate(context, leaf.pem, leaf.key.private_bytes(*form))
        return context


NAMED = {"server_name": "api"}


@pytest.mark.parametrize("kind", ["old root", "intermediate", "small key"])
async def test_a_ca_that_go_trusts_is_trusted(serve, connect, kind):
    issuer = Issued("root") if kind == "intermediate" else None
    authority = Issued("ca", issuer, rsa.generate_private_key(65537, 1024) if kind == "small key" else None)
    damaged = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    bundle = "# Főtanúsítvány\n".encode("utf-8-sig") + damaged + authority.pem.replace(b"\n", b"\r\n")
    client = await connect(await serve(echo, tls=authority.server()), ClientTls(bundle), config=NAMED)
    assert "head" in await ask(client)


async def test_the_certificate_and_name_are_checked_against_the_ca_file_as_it_is(serve, connect, tmp_path):
    authority, file = Issued("new"), tmp_path / "ca.crt"
    port = await serve(echo, tls=authority.server())
    file.write_bytes(Issued("old").pem)
    tls = ClientTls(file)
    client = await connect(port, tls, config=NAMED)
    for content in (b"", b"half written", authority.pem):
        file.write_bytes(content)
        with suppress(Untrusted):  # The failure that makes it look at the file.
            await ask(client)
        if content != authority.pem:
            with pytest.raises(Untrusted, match="certificate cannot be verified"):
                await ask(client)
    assert "head" in await ask(client)
    with pytest.raises(Untrusted, match="mismatch"):
        await ask(await connect(port, tls, config={"server_name": "other"}))


async def test_a_proxy_is_asked_for_a_tunnel_and_its_password_is_never_quoted(serve, connect):
    authority, heads = Issued("ca"), []
    port = await serve(echo, tls=authority.server())

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await head_of(reader))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    proxy = f"http://me:hunter%402@127.0.0.1:{await serve(saying(answer(b'', status=407)), tunnel)}"
    client = await connect(port, ClientTls(authority.pem), config=NAMED | {"proxy": proxy})
    with pytest.raises(NoAnswer, match="HTTP 407") as refused:
        await ask(client)
    assert "hunter" not in str(refused.value)
    assert "Proxy-Authorization" not in (await ask(client))["head"]
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert base64.b64encode(b"me:hunter@2").decode() in heads[0]
