import grpc
import pytest
from csi_provisioner_drivers.mock import Config, MockDriver
from csi_provisioner_drivers.mock.main import main
from csi_provisioner_drivers.mock.registration import Registrar

from provisioner.errors import UsageError
from tests.drivers.client import GIB, fails, running, segments, until


def test_flags_apply_and_disks_outlive_the_process(csi_socket, tmp_path):
    flags = ["--name=a.example", "--zones=a,b", "--pool=a=0", "--capacity=3Gi", f"--state-file={tmp_path}/state"]
    with running("csi-mock-driver", csi_socket, *flags, "--latency=1ms", "--fault=CreateVolume:ABORTED:1") as client:
        with fails("ABORTED"):
            client.create()
        volume = client.create()
        assert segments(volume) == [{"topology.a.example/zone": "b"}]
    with running("csi-mock-driver", csi_socket, *flags) as client:
        assert client.create() == volume
        assert client.GetCapacity().available_capacity == 2 * GIB


@pytest.mark.parametrize(
    "flag",
    [
        "--endpoint=tcp://127.0.0.1:1",
        "--name=a/b",
        "--capacity=lots",
        "--capacity=9000Pi",
        "--pool=a",
        "--latency=-1",
        "--capabilities=FLY",
        "--fault=CreateVolume:OK",
        "--fault=Create:ABORTED",
    ],
)
def test_a_bad_flag_is_named(flag, csi_socket, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([f"--endpoint={csi_socket}", flag])
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"kind": "Pod"}', b'{"disks": {"a": {}}}', b"\xff\xfe\x00"])
def test_a_foreign_state_file_is_refused_and_kept(content, csi_socket, tmp_path, capsys):
    state = tmp_path / "state"
    state.write_bytes(content)
    assert main([f"--endpoint={csi_socket}", f"--state-file={state}"]) == 2
    assert str(state) in capsys.readouterr().err
    assert state.read_bytes() == content


def test_a_state_file_saved_by_an_editor_is_read(tmp_path):
    state = tmp_path / "state"
    disk = MockDriver(Config(state_file=state)).add_disk("old")
    state.write_bytes(b"\xef\xbb\xbf" + state.read_bytes().replace(b",", b",\r\n"))
    assert MockDriver(Config(state_file=state)).disks() == [disk]


def test_a_path_that_cannot_be_a_socket_is_named_and_left_alone(csi_socket):
    csi_socket.write_text("data")
    for path in (csi_socket, csi_socket.parent / "missing/csi.sock", csi_socket.parent / ("x" * 120)):
        with pytest.raises(UsageError, match="Cannot listen on"):
            MockDriver().start(path)
    assert csi_socket.read_text() == "data"


def test_a_path_is_not_read_as_a_uri(csi_socket):
    driver, path = MockDriver(), csi_socket.with_name("a %41?b#c")
    driver.start(path)
    try:
        assert path.is_socket()
    finally:
        driver.stop()


def test_a_live_socket_is_not_taken_over(mock, csi_socket):
    _, client = mock(name="first")
    with pytest.raises(UsageError, match="Another process"):
        MockDriver().start(csi_socket)
    assert client.GetPluginInfo().name == "first"


def test_it_tells_the_kubelet_where_it_is_and_leaves_when_it_ends(csi_socket, capfd):
    registry = csi_socket.parent
    flags = ["--name=a.example", "--kubelet-registration-path=/on/host.sock", f"--plugin-registration-path={registry}"]
    socket = registry / "a.example-reg.sock"
    with running("csi-mock-driver", csi_socket, *flags), grpc.insecure_channel(f"unix:{socket}") as channel:
        until(socket.exists)

        def call(method, request):
            path = f"/pluginregistration.Registration/{method}"
            return channel.unary_unary(path)(request, timeout=30, wait_for_ready=True)

        # As bytes, so that the field numbers are checked against the protocol and not against our own stubs.
        assert call("GetInfo", b"") == b"\x0a\x09CSIPlugin\x12\x09a.example\x1a\x0d/on/host.sock\x22\x051.0.0"
        call("NotifyRegistrationStatus", b"\x12\x07no node")
        call("NotifyRegistrationStatus", b"\x08\x01")
    assert not socket.exists()
    log = capfd.readouterr().err
    assert "refused to register a.example, and will try again: no node" in log
    assert "has registered a.example" in log


def test_a_missing_registry_is_named_with_its_flag(csi_socket):
    registrar = Registrar("a.example", "/on/host.sock")
    with pytest.raises(UsageError, match="Give --plugin-registration-path"):
        registrar.start(csi_socket.parent / "missing/reg.sock")
