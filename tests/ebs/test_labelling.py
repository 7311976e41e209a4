"""The webhook and label-nodes against moto's EC2, on a real control plane."""

import socket

from provisioner.devcluster import objects
from provisioner.devcluster.objects import ZONE
from provisioner.labelling.ec2 import Ec2Placements
from provisioner.labelling.nodes.labels import Machine
from tests.harness import affinity, eventually, wait_for_event
from tests.harness.labelling import HOST, RACK, REGION, Shipped, Webhook, labels_of, node_of, refusal, volume

EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
A, B = "us-east-1a", "us-east-1b"


def in_tree(name, volume_id, **options):
    return volume(name, source={"awsElasticBlockStore": {"volumeID": volume_id}}, **options)


def instance(moto, **placement):
    reply = moto.ec2.run_instances(
        ImageId="ami-12345678", MinCount=1, MaxCount=1, Placement={"AvailabilityZone": A, **placement}
    )
    return f"aws:///{A}/{reply['Instances'][0]['InstanceId']}"


def test_ebs_volumes_of_every_spelling_get_their_zone_from_ec2(
    moto, cluster, api, workspace, controller_manager, scheduler
):
    for zone in (A, B):
        api.create_all(objects.node(zone, {ZONE: zone, EBS_ZONE: zone, REGION: "us-east-1"}, [EBS_ZONE], EBS))
    disk = moto.ec2.create_volume(AvailabilityZone=B, Size=1)["VolumeId"]
    webhook = Webhook(cluster, workspace)
    webhook.start(*webhook.args[1:], driver=EBS)

    spellings = [disk, f"aws://{B}/{disk}", f"aws:///{disk}"]
    for number, handle in enumerate(spellings):
        for pv in (volume(f"csi-{number}", handle, EBS), in_tree(f"in-tree-{number}", handle)):
            made = api.create(pv)
            assert (labels_of(made), affinity(made)) == ({ZONE: B, REGION: "us-east-1"}, [{ZONE: [B]}])
    for handle in ("vol-0123456789abcdef0", "vol-*"):
        assert "does not exist" in refusal(api, in_tree("gone", handle))
    assert "contradicts" in refusal(api, in_tree("wrong", disk, labels={ZONE: A}))
    assert "contradicts" in refusal(api, volume("wrong", disk, EBS, labels={REGION: "eu-west-1"}))

    for name in ("csi-0", "in-tree-1"):
        api.create_all([objects.claim(name, "", volumeName=name), objects.pod(name, [name])])
    assert [node_of(api, name) for name in ("csi-0", "in-tree-1")] == [B, B]
    assert webhook.forbidden() == []


def test_an_ec2_that_does_not_answer_gives_a_refusal_that_says_so(cluster, api, workspace):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        Webhook(cluster, workspace).start("--provider=ec2", "--timeout=500ms", driver=EBS, env=env)
        text = refusal(api, in_tree("unknown", "vol-0123456789abcdef0"))
    assert f"The provider for {EBS} is down or unavailable" in text


def test_nodes_get_their_dedicated_host_and_a_move_is_followed(moto, cluster, api, workspace):
    providers = {
        "dedicated": instance(moto, HostId="h-0aaa"),
        "moved": instance(moto, HostId="h-0bbb"),
        "shared": instance(moto),
        "gone": f"aws:///{A}/i-0123456789abcdef0",
        "on-premises": "vsphere://4201",
    }
    for name, provider in providers.items():
        own = {} if name == "dedicated" else {HOST: "h-0aaa" if name == "moved" else "theirs"}
        api.create_all(objects.node(name, own, None, providerID=provider))
    command = Shipped(cluster, "label-nodes")
    running = command.child(workspace, "--ec2", "--watch", "--apply")
    eventually(lambda: "Watching" in running.log)

    wait_for_event(api, api.get("Node", "moved"), "NodeMoved", "h-0aaa -> h-0bbb")
    hosts = {node["metadata"]["name"]: labels_of(node)[HOST] for node in api.list("Node")}
    assert hosts == dict.fromkeys(providers, "theirs") | {"dedicated": "h-0aaa", "moved": "h-0bbb"}
    assert command.forbidden() == []


def test_partitions_become_racks_and_requests_keep_to_the_limit_on_filters(moto):
    source, sizes = Ec2Placements({"physical-host": HOST, "rack": RACK}), []

    def add_partition(parsed, **_):
        """moto does not model placement groups."""
        for reservation in parsed["Reservations"]:
            reservation["Instances"][0]["Placement"] |= {"GroupName": "kafka", "PartitionNumber": 2}

    events = source._ec2.meta.events
    events.register("after-call.ec2.DescribeInstances", add_partition)
    events.register("provide-client-params", lambda params, **_: sizes.append(len(params["Filters"][0]["Values"])))
    nodes = {f"gone-{n}": Machine({}, provider_id=f"aws:///{A}/i-{n:017x}") for n in range(250)}
    assert source(nodes | {"broker": Machine({}, provider_id=instance(moto))}) == {
        "broker": {"rack": f"{A}-kafka-partition-2"}
    }
    assert sizes == [200, 51]
