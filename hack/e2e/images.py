"""Builds the images, and leaves them unpacked in a containerd store."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

from provisioner.errors import UsageError

from . import CHECKOUT, OUTPUT, downloads, sandbox

IMAGE = "localhost/csi-provisioner:e2e"
STORE = OUTPUT / "containerd"
MOST_ADDED_MEGABYTES = 50


def build() -> None:
    root = downloads.node_root()
    binds = {"/base": downloads.base_root(), "/wheels": downloads.wheels(), "/src": CHECKOUT}
    folder = OUTPUT / "run/builder"
    print(f"Building {IMAGE} from deploy/Containerfile.", flush=True)
    shutil.rmtree(STORE, ignore_errors=True)
    sandbox.run("images", sandbox.in_node_root(root, folder, binds, "build-images.sh"), OUTPUT / "images.log")

    added = _added_bytes(folder / "var/images/csi-provisioner.tar") / 1e6
    print(f"The image adds {added:.1f} MB to its base, compressed.", flush=True)
    if added > MOST_ADDED_MEGABYTES:
        raise UsageError(f"That is over {MOST_ADDED_MEGABYTES} MB. See what deploy/install-image.sh can leave out.")
    (folder / "var/lib/containerd").rename(STORE)


def _added_bytes(archive: Path) -> int:
    """The size of the layers above the base's one, compressed as for a push to a registry."""
    with tarfile.open(archive) as image:
        [manifest] = json.load(image.extractfile("manifest.json"))
        layers = (image.extractfile(name).read() for name in manifest["Layers"][1:])
        return sum(len(gzip.compress(layer, compresslevel=6)) for layer in layers)
