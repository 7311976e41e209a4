"""Generate the Python stubs of the files in proto/, or check that the committed ones are current."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# Each file in proto/, with the folder of its stubs and the path by which that folder is imported.
PROTOS = {
    "csi": ("provisioner/csi", "provisioner/csi"),
    "registration": ("drivers/mock", "csi_provisioner_drivers/mock"),
}


def generate(root: Path) -> dict[Path, bytes]:
    """Return what each stub file under `root` should hold."""
    plugin = Path(sysconfig.get_path("scripts"), "protoc-gen-mypy")
    stubs = {}
    with tempfile.TemporaryDirectory() as out:
        for name, (folder, package) in PROTOS.items():
            # The mapped path gives the stubs their real module name, which pickling needs.
            options = [f"-I{package}=proto", f"--plugin={plugin}", f"--python_out={out}", f"--mypy_out=quiet:{out}"]
            command = [sys.executable, "-m", "grpc_tools.protoc", *options, f"{package}/{name}.proto"]
            if subprocess.run(command, cwd=root).returncode:
                sys.exit("protoc failed: see above. It needs the dev extra: pip install -e '.[dev]'")
            for file in (f"{name}_pb2.py", f"{name}_pb2.pyi"):
                stubs[root / folder / file] = Path(out, package, file).read_bytes()
    return stubs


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
