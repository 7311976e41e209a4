import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.types import Expression, Meta, StorageClass, TopologyTerm
from provisioner.topology.intree import PLUGINS, plugin_for
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE

BY_NAME = {plugin.name.removeprefix("kubernetes.io/"): plugin for plugin in PLUGINS}
FSTYPE = "csi.storage.k8s.io/fstype"


def translated(name, parameters=None, allowed=()):
    terms = tuple(TopologyTerm(tuple(Expression(k, tuple(v)) for k, v in term.items())) for term in allowed)
    sc = StorageClass(Meta("old", uid="1"), BY_NAME[name].name, parameters or {}, allowed_topologies=terms)
    result = BY_NAME[name].translate_class(sc)
    assert (result.metadata, result.provisioner) == (sc.metadata, sc.provisioner)
    return result


def allowed_of(sc):
    return [{e.key: list(e.values) for e in term.match_label_expressions} for term in sc.allowed_topologies]


def test_only_the_seven_drivers_have_a_plugin():
    assert len({plugin_for(plugin.driver) for plugin in PLUGINS}) == 7
    assert plugin_for("ebs.csi.aws.com").name == "kubernetes.io/aws-ebs"
    assert plugin_for("kubernetes.io/aws-ebs") is None


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("aws-ebs", {"fsType": "xfs", "type": "io1"}, {FSTYPE: "xfs", "type": "io1"}),
        ("aws-ebs", {"iopsPerGB": "9"}, {"iopsPerGB": "9", "allowautoiopspergbincrease": "true"}),
        ("aws-ebs", {"fsType": "xfs", FSTYPE: "ext4"}, {FSTYPE: "ext4"}),
        ("gce-pd", {"FSTYPE": "xfs", "Zone": "a"}, {FSTYPE: "xfs"}),
        ("azure-disk", {"fsType": "xfs", "zones": "a"}, {"fsType": "xfs"}),
        ("azure-file", {"fsType": "xfs", "zone": "a"}, {"fsType": "xfs", "zone": "a"}),
        ("cinder", {"fsType": "xfs", "zone": "a"}, {FSTYPE: "xfs", "zone": "a"}),
        (
            "vsphere-volume",
            {"storagePolicyName": "gold", "diskFormat": "thin", "unknown": "x"},
            {"storagepolicyname": "gold", "diskformat-migrationparam": "thin", "csimigration": "true"},
        ),
    ],
)
def test_parameters_get_the_drivers_spelling(name, given, wanted):
    assert translated(name, given).parameters == wanted


def test_the_portworx_secret_serves_every_call():
    given = {"openstorage.io/auth-secret-name": "px", "openstorage.io/auth-secret-namespace": "apps", "repl": "2"}
    parameters = translated("portworx-volume", given).parameters
    assert sorted(parameters.values()) == ["2", *["apps"] * 6, *["px"] * 6]
    assert parameters["csi.storage.k8s.io/provisioner-secret-name"] == "px"


@pytest.mark.parametrize("name", ["aws-ebs", "gce-pd", "azure-disk"])
def test_zone_parameters_stand_for_allowed_topologies_and_cannot_go_with_them(name):
    key = BY_NAME[name].zone_key
    assert allowed_of(translated(name, {"zone": "a"})) == [{key: ["a"]}]
    assert allowed_of(translated(name, {"zones": "a,b"})) == [{key: ["a", "b"]}]
    with pytest.raises(Refusal, match="Class old has both the parameter zone and allowedTopologies"):
        translated(name, {"zone": "a"}, [{ZONE: ["a"]}])


def test_a_class_with_zone_and_zones_means_the_same_in_any_order():
    for parameters in ({"zone": "a", "zones": "b,c"}, {"zones": "b,c", "zone": "a"}):
        assert allowed_of(translated("gce-pd", parameters)) == [{"topology.gke.io/zone": ["b", "c"]}]


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("label", [ZONE, BETA_ZONE])
def test_zone_labels_become_the_drivers_key_and_other_labels_stay(name, label):
    key = BY_NAME[name].zone_key or label
    assert allowed_of(translated(name, allowed=[{label: ["a"], REGION: ["r"]}])) == [{key: ["a"], REGION: ["r"]}]


def test_an_azure_fault_domain_is_no_zone():
    sc = translated("azure-disk", allowed=[{ZONE: ["0", "eastus-1"]}])
    assert allowed_of(sc) == [{"topology.disk.csi.azure.com/zone": ["", "eastus-1"]}]
