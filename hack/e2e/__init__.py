"""Three real kubelets on this machine, without Docker or a registry, for the tests in tests/e2e.

    downloads.py   a root filesystem for the nodes, a base image and wheels, cached for the user
    images.py      builds deploy/Containerfile, and loads it into a containerd store that each node starts from
    cluster.py     the network, the control plane and the nodes, and then pytest
    sandbox.py     the namespaces and cgroups in which all of that runs

Only the downloads use the machine's network. Nothing is written outside the cache and build/e2e.

No mount, route or kernel setting of the machine changes. When a run ends, also by Ctrl-C or SIGTERM, its processes,
cgroups and working folder are gone. After SIGKILL the processes end too, but empty cgroups named csi-e2e-* stay.
The build fails if the image adds more than 50 MB to its base, with each layer compressed by gzip.
"""

from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
OUTPUT = CHECKOUT / "build/e2e"
