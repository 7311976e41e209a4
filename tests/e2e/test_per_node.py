"""deploy/overlays/per-node, as shipped."""

from tests.e2e.kubectl import CSI, affinity


def test_each_node_makes_keeps_and_deletes_its_own_volumes(k8s):
    with k8s.installed("deploy/overlays/per-node"):
        k8s.wait_for_node_drivers()
        drivers = {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in k8s.pods("csi-mock-node")}

        def folders_on(node):
            return k8s.shell(drivers[node], "ls /csi/volumes", container="driver", namespace=CSI).split()

        pods = k8s.start_example("local", replicas=3)
        k8s.wait_for_starts(pods, 1)
        assert len(k8s.names("csistoragecapacities", namespace=CSI)) == 3
        handles = set()
        for pod in pods:
            node, volume = k8s.node_of(pod), k8s.volume_of(pod)
            handle = volume["spec"]["csi"]["volumeHandle"]
            assert affinity(volume) == [{"topology.mock.csi.example.com/node": [node]}]
            assert [each for each in drivers if handle in folders_on(each)] == [node]
            handles.add(handle)
            k8s.shell(pod, "mkdir -m 700 /data/private; touch /data/private/file")

        k8s.delete_pods(pods)
        k8s.wait_for_starts(pods, 2)

        k8s.delete_workloads()
        assert not any(handles.intersection(folders_on(node)) for node in drivers)
