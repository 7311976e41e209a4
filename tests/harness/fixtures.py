"""The fixtures that the docstring of this package describes."""

import time
from contextlib import closing

import pytest

from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import Workspace
from tests.harness.crds import Crds
from tests.harness.driver import RecordingDriver
from tests.harness.forking import ForkedChild
from tests.harness.permissions import USER, Permissions
from tests.harness.proxy import Proxy
from tests.harness.sidecar import Sidecar
from tests.harness.wipe import Wiper

COMPONENTS = ("controller_manager", "scheduler")


class SharedPlane:
    """The session's control plane, and what it takes to hand it to the next test."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.permissions = Permissions(cluster.api)
        self._wiper = Wiper(cluster.etcd_url)
        self._server = cluster.apiserver.pid

    def reset(self, wanted):
        cluster = self.cluster
        cluster.apiserver.start()
        # After an outage of the API server, the components would be backing off.
        restarted, self._server = self._server != cluster.apiserver.pid, cluster.apiserver.pid
        for name in COMPONENTS:
            if restarted or name not in wanted:
                getattr(cluster, name).kill()
        self._wiper.wipe()
        while (cluster.controller_manager.running or cluster.scheduler.running) and self._components_answer():
            self._wiper.wipe()
        self.permissions.restore()
        cluster.forget_requests()

    def _components_answer(self):
        """A component that stays up may still write an object or an event, until it has seen all the deletions."""
        time.sleep(0.2)
        return bool(self._wiper.leftovers())


@pytest.fixture(scope="session")
def _shared_plane(_nothing_outside):
    with ControlPlane(users={USER: [], "nobody": []}, audit=USER) as cluster:
        yield SharedPlane(cluster)


@pytest.fixture
def cluster(_shared_plane, request):
    _shared_plane.reset(request.fixturenames)
    return _shared_plane.cluster


@pytest.fixture
def api(cluster):
    return cluster.api


@pytest.fixture
def controller_manager(cluster):
    return cluster.controller_manager.start()


@pytest.fixture
def scheduler(cluster):
    return cluster.scheduler.start()


@pytest.fixture
def permissions(cluster, _shared_plane):
    return _shared_plane.permissions


@pytest.fixture
def crds(api):
    return Crds(api)


@pytest.fixture
def proxy(cluster):
    with closing(Proxy(cluster)) as made:
        yield made


@pytest.fixture
def workspace():
    with Workspace(ForkedChild) as made:
        yield made


@pytest.fixture
def start_driver(workspace):
    started = []

    def start(**config):
        started.append(RecordingDriver(workspace.folder / f"csi-{len(started)}.sock", **config))
        return started[-1].start()

    yield start
    for each in started:
        each.close()


@pytest.fixture
def driver(start_driver):
    return start_driver()


@pytest.fixture
def start_sidecar(cluster, workspace):
    def start(driver, *args, env=None, kubeconfig=None):
        socket = getattr(driver, "socket", driver)
        return Sidecar(cluster, workspace, socket, kubeconfig, args, env or {})

    return start


def _may_need_the_shared_plane(item):
    """The contract's tests ask for it only as they run."""
    return "_shared_plane" in item.fixturenames or item.path.name == "test_contract.py"


def pytest_configure(config):
    config.addinivalue_line("markers", "as_long_as(tests): it takes as long as so many usual tests on a control plane")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that need the same components follow each other, so that those stay up. Being long, they go first.

    The tests that share a control plane are dealt out evenly to two groups, each of which stays in one process. All
    others, such as the demo's, go to whichever process is free.
    """
    items.sort(key=lambda item: [name not in item.fixturenames for name in COMPONENTS])
    loads = {"control-plane-0": 0, "control-plane-1": 0}
    for item in filter(_may_need_the_shared_plane, items):
        lighter = min(loads, key=loads.get)
        item.add_marker(pytest.mark.xdist_group(lighter))
        mark = item.get_closest_marker("as_long_as")
        loads[lighter] += mark.kwargs["tests"] if mark else 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    workspace = getattr(item, "funcargs", {}).get("workspace")
    if report.failed and report.when != "teardown" and workspace:
        for child in workspace.children:
            state = "running" if child.running else "ended"
            report.sections.append((f"End of the log of {child.log_file.stem} ({state})", child.log_tail(40)))
    return report
