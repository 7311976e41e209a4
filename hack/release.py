"""Builds the files of a release into dist/, which it empties first. `make release` runs this and then tests them."""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from provisioner import __version__
from provisioner.devcluster import programs
from provisioner.errors import UsageError

CHECKOUT = Path(__file__).parents[1]
DEPLOY = CHECKOUT / "deploy"
DIST = CHECKOUT / "dist"
CHECKSUMS = "SHA256SUMS"
_OUR_IMAGE = re.compile(rf"(?<=image: )csi-provisioner:{re.escape(__version__)}(?P<ebs>-ebs)?$", re.MULTILINE)
_IMAGE_REFERENCE = re.compile(r"([\w.:-]+/)*[a-z0-9._-]+(:\w[\w.-]*|(:\w[\w.-]*)?@sha256:[0-9a-f]{64})", re.ASCII)


def manifests(image: str, ebs_image: str) -> dict[str, str]:
    """Each kustomization that can be applied and each patch, with these images, by the name of its file."""
    for variable, reference in (("IMAGE", image), ("EBS_IMAGE", ebs_image)):
        if not _IMAGE_REFERENCE.fullmatch(reference):
            raise UsageError(f"{variable} is {reference!r}, which is no image. Give NAME:TAG or NAME@sha256:DIGEST.")
    texts = {file.with_suffix(""): file.read_text() for file in DEPLOY.glob("*/patch.yaml")}
    for file in DEPLOY.rglob("kustomization.yaml"):
        if yaml.safe_load(file.read_text()).get("kind") != "Component":
            texts[file.parent] = subprocess.check_output([programs.kustomize(), "build", file.parent], text=True)

    def given_image(ours: re.Match[str]) -> str:
        return ebs_image if ours["ebs"] else image

    return {
        "-".join(path.relative_to(DEPLOY).parts) + ".yaml": _OUR_IMAGE.sub(given_image, text)
        for path, text in texts.items()
    }


def export_commit(checkout: Path, folder: Path) -> None:
    """Copies the files of HEAD, so that nothing that only this machine has gets into a release."""
    if not (checkout / ".git").exists():
        raise UsageError(f"{checkout} is no git checkout. Make a release from a clone.")
    git = ["git", "-C", str(checkout)]
    if changes := subprocess.check_output([*git, "status", "--short"], text=True):
        raise UsageError(f"A release is made from a commit. Commit or remove these changes first:\n{changes.rstrip()}")
    subprocess.run([*git, "checkout-index", "--all", f"--prefix={folder}/"], check=True)


def build_release(image: str, ebs_image: str) -> None:
    rendered = manifests(image, ebs_image)
    with tempfile.TemporaryDirectory() as source:
        export_commit(CHECKOUT, Path(source))
        # Without this, the source archive would hold the packages, but not the tests, the manifests or the Makefile.
        Path(source, "MANIFEST.in").write_text("graft .\n")
        shutil.rmtree(DIST, ignore_errors=True)
        # It builds the wheel from the source archive.
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", DIST, source], check=True)
    (DIST / "manifests").mkdir()
    for name, text in rendered.items():
        (DIST / "manifests" / name).write_text(text)
    files = sorted(file for file in DIST.rglob("*") if file.is_file())
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(DIST)}\n" for file in files]
    (DIST / CHECKSUMS).write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.release", description=__doc__)
    parser.add_argument("image", help="The image that the manifests name.")
    parser.add_argument("ebs_image", help="The same with boto3, for the manifests that need it.")
    arguments = parser.parse_args()
    try:
        build_release(arguments.image, arguments.ebs_image)
    except (UsageError, subprocess.CalledProcessError) as error:
        sys.exit(f"No release was made. {error}")


if __name__ == "__main__":
    main()
