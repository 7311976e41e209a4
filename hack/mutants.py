"""Plants small faults in the modules that decide on a disk or a place, and names each that the quick tests miss.

mutmut does the work, with its settings in pyproject.toml. A mutant may survive only if tests/mutants.toml says why.
"""

import argparse
import json
import subprocess
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mutmut.mutation.data import SourceFileMutationData
from mutmut.mutation.diff_apply import get_diff_for_mutant
from mutmut.stats import status_by_exit_code
from mutmut.utils.file_utils import walk_mutatable_files
from mutmut.utils.format_utils import orig_function_and_class_names_from_key

REASONS = Path("tests/mutants.toml")
# A mutant that makes a test run for ever is noticed too.
NOTICED = ("killed", "timeout")


class Survivor(NamedTuple):
    """It goes by its function and its text, because mutmut's numbers change with each edit."""

    function: str
    before: str
    after: str
    status: str

    @property
    def key(self) -> str:
        return f"{self.function}: {self.after or f'without {self.before}'}"


def _module_of(path: Path) -> str:
    return ".".join(path.with_suffix("").parts)


def _chosen_files() -> list[Path]:
    parser = argparse.ArgumentParser("make mutants", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="a module or a package, such as topology.proof")
    names = parser.parse_args().modules
    files = sorted(walk_mutatable_files())
    chosen = set()
    for name in names:
        dotted = name.removesuffix(".py").strip("/").replace("/", ".")
        matching = [path for path in files if f".{dotted}." in f".{_module_of(path)}."]
        if not matching:
            parser.error(f"{name} is not one of the modules that are mutated: {', '.join(map(_module_of, files))}")
        chosen.update(matching)
    return sorted(chosen) or files


def _statuses(path: Path) -> dict[str, str]:
    results = SourceFileMutationData(path=path)
    results.load()
    return {mutant: status_by_exit_code[code] for mutant, code in results.exit_code_by_key.items()}


def _changed_text(diff: list[str], sign: str) -> str:
    return " ".join(line[1:].strip() for line in diff if line.startswith(sign))


def _survivors(path: Path) -> Iterator[Survivor]:
    for mutant, status in _statuses(path).items():
        if status not in NOTICED:
            function, _ = orig_function_and_class_names_from_key(mutant)
            diff = get_diff_for_mutant(mutant, path=path).splitlines()[2:]
            yield Survivor(function, _changed_text(diff, "-"), _changed_text(diff, "+"), status)


def _report(path: Path, reasons: dict[str, str]) -> Counter[str]:
    survivors = list(_survivors(path))
    unexplained = [survivor for survivor in survivors if not reasons.get(survivor.key)]
    outdated = sorted(reasons.keys() - {survivor.key for survivor in survivors})
    if unexplained or outdated:
        print(f'\n["{_module_of(path)}"]')
    for survivor in unexplained:
        print(f"# {survivor.status.capitalize()}, in place of: {survivor.before}")
        print(f'{json.dumps(survivor.key)} = ""')
    for key in outdated:
        print(f"# This mutant is killed or gone, so remove its reason: {key}")
    return Counter(mutants=len(_statuses(path)), survivors=len(survivors), open=len(unexplained) + len(outdated))


def main() -> int:
    files = _chosen_files()
    # mutmut begins the name of each function with an x.
    patterns = [f"{_module_of(path)}.x*" for path in files]
    run = subprocess.run([Path(sys.executable).with_name("mutmut"), "run", *patterns], check=False)
    if run.returncode:
        return run.returncode
    reasons = tomllib.loads(REASONS.read_text(encoding="utf-8"))
    total = sum((_report(path, reasons.get(_module_of(path), {})) for path in files), Counter())
    print(f"\n{total['survivors']} of {total['mutants']} mutants survive.")
    if total["open"]:
        print(f"Write a test for each mutant above, or say in {REASONS} why it makes no difference.")
    return 1 if total["open"] else 0


if __name__ == "__main__":
    sys.exit(main())
