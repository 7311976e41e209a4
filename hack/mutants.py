"""Plants small faults in the modules that decide on a disk or a place, and names each that the unit tests miss.

mutmut does the work, with its settings in pyproject.toml. A mutant may survive only if tests/mutants.toml says why.

It changes no constants, tables or properties, and its changes to strings and to a call's arguments are switched off.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tomllib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from mutmut.__main__ import cli
from mutmut.configuration import config
from mutmut.mutation.data import SourceFileMutationData
from mutmut.mutation.diff_apply import get_diff_for_mutant
from mutmut.stats import status_by_exit_code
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
    files = sorted(map(Path, config().only_mutate))
    if missing := [path for path in files if not path.exists()]:
        parser.error(f"{missing[0]} does not exist. Correct only_mutate in pyproject.toml.")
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


def _report(path: Path, reasons: dict[str, str]) -> bool:
    """Returns whether the reasons are those of the survivors. What it prints can be pasted among them."""
    survivors = list(_survivors(path))
    unexplained = [survivor for survivor in survivors if not reasons.get(survivor.key)]
    outdated = sorted(reasons.keys() - {survivor.key for survivor in survivors})
    print(f'\n["{_module_of(path)}"]  # {len(survivors)} of {len(_statuses(path))} mutants survive.')
    for survivor in unexplained:
        print(f"# {survivor.status.capitalize()}, in place of: {survivor.before}")
        print(f'{json.dumps(survivor.key)} = ""')
    for key in outdated:
        print(f"# This mutant is killed or gone, so remove its reason: {key}")
    return not unexplained and not outdated


def _try_package(package: str, files: list[Path]) -> None:
    """mutmut keeps its state in its modules, so each package needs a process of its own."""
    settings = config()
    settings.only_mutate = [str(path) for path in files]
    settings.pytest_add_cli_args_test_selection = [f"tests/unit/{package}"]
    # mutmut would trust an old result, also after a change to the code that the mutant calls.
    shutil.rmtree(settings.mutants_dir, ignore_errors=True)
    cli.main(["run"], standalone_mode=False)
    reasons = tomllib.loads(REASONS.read_text(encoding="utf-8"))
    explained = [_report(path, reasons.get(_module_of(path), {})) for path in files]
    if not all(explained):
        sys.exit(f"\nWrite a test for each mutant above, or say in {REASONS} why it makes no difference.")


def main() -> int:
    failed = []
    for package, files in groupby(_chosen_files(), key=lambda path: path.parts[1]):
        process = multiprocessing.Process(target=_try_package, args=(package, list(files)))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(package)
    print(f"\nNot in order: {', '.join(failed)}." if failed else "\nEach mutant is killed, or has its reason.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
