import json
import re
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys
from provisioner import logs
from provisioner.logs import EACH_VOLUME
logs.configure(int(sys.argv[1]), sys.argv[2])
ours = logging.getLogger("provisioner.test")
ours.warning("claim %s", "a\\nE0101 forged\\x1b[0m")
ours.log(EACH_VOLUME, "volume")
ours.debug("detail")
logging.getLogger("library").debug("Authorization: Bearer")
"""


def lines(verbosity, style):
    command = [sys.executable, "-c", SCRIPT, str(verbosity), style]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_a_text_line_has_klogs_head_and_users_text_cannot_start_another():
    [line] = lines(0, "text")
    assert re.fullmatch(r"W\d{4} [\d:]{8}\.\d{6} +\d+ \S+:\d+\] claim a\\nE0101 forged\\x1b\[0m", line)


@pytest.mark.parametrize(("verbosity", "more"), [(2, ["volume"]), (10, ["volume", "detail"])])
def test_verbosity_adds_our_lines_and_never_a_librarys(verbosity, more):
    assert [json.loads(line)["msg"] for line in lines(verbosity, "json")] == ["claim a\nE0101 forged\x1b[0m", *more]
