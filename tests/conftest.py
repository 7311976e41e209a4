"""Keeps every test away from the developer's own clusters and clouds, and loads the fixtures of `tests.harness`."""

import gc
import os
import socket

import pytest

from provisioner.devcluster.programs import cache_home

pytest.register_assert_rewrite("tests.harness")
pytest_plugins = ["tests.harness.fixtures"]

OUTSIDE_PREFIXES = ("AWS_", "BOTO_", "KUBECONFIG", "KUBERNETES_", "CSI_ENDPOINT", "XDG_CONFIG_HOME")
POD_VARIABLES = ("NAMESPACE", "NODE_NAME", "POD_NAME", "POD_NAMESPACE")


def pytest_collection_finish():
    """The collector would walk all modules and tests again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _nothing_outside(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, socket.socket() as dead_end:
        for name in list(os.environ):
            if name.startswith(OUTSIDE_PREFIXES) or name in (*POD_VARIABLES, "COLUMNS"):
                patch.delenv(name)
        # Bound but not listening: an AWS client that was given no endpoint is refused at once.
        dead_end.bind(("127.0.0.1", 0))
        settings = {
            "XDG_CACHE_HOME": str(cache_home()),
            "HOME": str(tmp_path_factory.mktemp("home")),
            "CSI_PROVISIONER_TRACEBACK": "1",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{dead_end.getsockname()[1]}",
            "no_proxy": ",".join(filter(None, ["127.0.0.1", "localhost", os.environ.get("no_proxy")])),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
