"""A local control plane for the demo, the tests and the benchmark.

with ControlPlane() as cluster:
    cluster.api.create_all([*objects.node("a-1", {"rack": "1"}, keys=["rack"]), objects.storage_class("fast")])
    cluster.controller_manager.start()
    cluster.scheduler.start()
"""
