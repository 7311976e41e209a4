import pytest

from provisioner.cli.main import main


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("move -A", "Say which claims to move"),
        ("move pv/one", "Say which claims to move"),
        ("move deploy/web", "Cannot make out the object"),
        ("move pvc/data --to-zone=", "the value is empty"),
        ("move -A --from-zone=a --to-zone=a", "are the same"),
        ("rebind pvc/one pvc/two pv/old", "Say which claim is to get which PV"),
        ("rebind pvc/one pv/old pvc/two pv/old", "named twice"),
    ],
)
def test_a_mistake_is_named_before_any_cluster_is_asked(capsys, tmp_path, line, complaint):
    assert main([*line.split(), f"--kubeconfig={tmp_path}/absent"]) == 2
    assert complaint in capsys.readouterr().err
