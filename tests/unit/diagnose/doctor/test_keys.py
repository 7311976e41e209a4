from provisioner.devcluster.objects import ZONE, node

EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
ALIBABA, ALIBABA_ZONE = "diskplugin.csi.alibabacloud.com", "topology.diskplugin.csi.alibabacloud.com/zone"
COMPUTE = "eks.amazonaws.com/compute-type"


def beside(labels, driver=EBS, key=EBS_ZONE):
    return [*node("plain", {ZONE: "a", key: "a"}, [key], driver), *node("odd", {ZONE: "a"} | labels, None)]


def test_a_fargate_node_is_no_finding_and_the_exclusion_is_shown(ask):
    scene = beside({COMPUTE: "fargate"})
    assert not ask(scene, "doctor").json["findings"]
    assert f"{COMPUTE} notin (fargate,auto,hybrid)" in " ".join(ask(scene, "doctor", output="text").out.split())


def test_an_objection_is_a_finding_only_where_the_key_blocks_scaling_and_its_flag_settles_it(ask):
    ebs = beside({"kind": "metal"})
    alibaba = beside({"kind": "metal", ALIBABA_ZONE: "b"}, ALIBABA, ALIBABA_ZONE)
    assert not ask(ebs, "doctor").json["findings"]
    assert "because of odd" in ask(ebs, "doctor", output="text").out

    flag = f"--topology-key-map={ALIBABA_ZONE}={ALIBABA_ZONE}"
    [finding] = ask(alibaba, "doctor").json["findings"]
    assert finding["severity"] == "problem" and flag in finding["wayOut"]
    assert not ask(alibaba, "doctor", flag).json["findings"]
