import asyncio
from contextlib import suppress

import pytest

from provisioner.sidecar import endpoint

HEADERS = b"\r\nHost: x\r\nConnection: close\r\n\r\n"


@pytest.fixture
async def address():
    listener = endpoint.listen(("127.0.0.1", 0))
    serving = asyncio.create_task(endpoint.serve(listener, {"/healthz": lambda: (200, b"ok")}))
    yield listener.getsockname()
    serving.cancel()
    await asyncio.wait([serving])


async def ask(address, request):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(request)
    try:
        return await reader.read()
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("line", "status", "ending"),
    [
        (b"GET /healthz?verbose HTTP/1.1", b"200", b"\r\n\r\nok"),
        (b"HEAD /healthz HTTP/1.1", b"200", b"\r\n\r\n"),
        (b"POST /healthz HTTP/1.1", b"405", b"Use GET\n"),
        (b"GET /debug/pprof/ HTTP/1.1", b"404", b"The paths are /healthz\n"),
        (b"\xff\x00", b"400", b""),
    ],
)
async def test_each_request_gets_its_answer(address, caplog, line, status, ending):
    answer = await ask(address, line + HEADERS)
    assert answer.split()[1] == status and answer.endswith(ending)
    assert "Traceback" not in caplog.text


async def test_a_silent_or_endless_request_holds_up_no_probe(address):
    _, silent = await asyncio.open_connection(*address)
    with suppress(ConnectionError):
        assert b" 400 " in await ask(address, b"GET /" + b"x" * 100_000)
    assert (await ask(address, b"GET /healthz HTTP/1.1" + HEADERS)).endswith(b"ok")
    silent.close()
