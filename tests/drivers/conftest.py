import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from csi_provisioner_drivers.mock import Config, MockDriver

from tests.drivers.client import Client


@pytest.fixture
def csi_socket():
    """Not under tmp_path, which can be longer than a socket's address."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "csi.sock")


@pytest.fixture
def mock(csi_socket):
    """Starts a mock driver with the given settings, and returns it with a client."""
    with ExitStack() as stack:

        def start(**settings):
            driver = MockDriver(Config(**settings))
            driver.start(csi_socket)
            stack.callback(driver.stop)
            return driver, stack.enter_context(Client(csi_socket))

        yield start
