"""Runs explain, plan and doctor inside the test's process."""

import contextlib
import gc
import io
import json
from typing import NamedTuple

from provisioner.cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def run(*args):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, args)))
        except SystemExit as end:
            status = end.code
        finally:
            gc.enable()
    out.flush()
    return Ran(status, out.buffer.getvalue().decode(), err.getvalue())


def saved(folder, objects, name="objects.json"):
    path = folder / name
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=1))
    return path
