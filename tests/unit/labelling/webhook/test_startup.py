import json
import socket
import ssl

import pytest
from aiohttp import web

from provisioner.errors import UsageError
from provisioner.labelling.webhook.server import serving
from tests.harness import run_cli


async def test_an_address_that_is_no_host_name_is_refused():
    with pytest.raises(UsageError, match="no host name"):
        async with serving(web.Application(), "a..b", 9443, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)):
            pass


def test_it_does_not_guess_the_secrets_namespace_while_the_api_server_is_down(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cluster = {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        kubeconfig = {
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own"}}],
            "clusters": [{"name": "own", "cluster": cluster}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        flags = f"--kubeconfig={tmp_path}/config", f"--csi-address={tmp_path}/s"
        done = run_cli("webhook", *flags, env={"AWS_REGION": None, "AWS_DEFAULT_REGION": None})
    assert (done.returncode, "no connection" in done.stderr) == (2, True), done.stderr
