"""Generate the Python stubs of proto/csi.proto, or check that the committed ones are current."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGE = "provisioner/csi"
STUBS = ("csi_pb2.py", "csi_pb2.pyi")


def generate(root: Path) -> dict[Path, bytes]:
    """Return what each stub file under `root` should hold."""
    plugin = Path(sysconfig.get_path("scripts"), "protoc-gen-mypy")
    with tempfile.TemporaryDirectory() as out:
        # The mapped path gives the stubs their real module name, which pickling needs.
        options = [f"-I{PACKAGE}=proto", f"--plugin={plugin}", f"--python_out={out}", f"--mypy_out=quiet:{out}"]
        protoc = subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, f"{PACKAGE}/csi.proto"], cwd=root)
        if protoc.returncode:
            sys.exit("protoc failed: see above. It needs the dev extra: pip install -e '.[dev]'")
        return {root / PACKAGE / name: Path(out, PACKAGE, name).read_bytes() for name in STUBS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a stub is out of date")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[1], help="the checkout")
    args = parser.parse_args()
    stale = {path: text for path, text in generate(args.root).items() if not path.exists() or path.read_bytes() != text}
    for path, text in stale.items():
        if args.check:
            print(f"{path} is out of date. Run hack/generate_stubs.py.", file=sys.stderr)
        else:
            path.write_bytes(text)
    return 1 if args.check and stale else 0


if __name__ == "__main__":
    sys.exit(main())
