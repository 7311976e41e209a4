"""Runs seeded histories of the sidecar, and says how to replay each that fails."""

import argparse
import gc
import logging
import os
import sys
import time
from contextlib import nullcontext

from tests.simulation.history import play
from tests.simulation.plots import plot_of
from tests.simulation.regressions import REGRESSIONS

COMMAND = "python -m tests.simulation"


class _VirtualTime(logging.Formatter):
    def formatTime(self, record, datefmt=None):
        return f"{time.monotonic():9.3f}"


def _parse():
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one seed, and print all that happens")
    parser.add_argument("--without", choices=REGRESSIONS, help="take a fix out, and stop at the first failure")
    return parser.parse_args()


def _set_up_logging(replaying):
    if replaying:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_VirtualTime("%(asctime)s %(message).400s"))
        logging.basicConfig(level=logging.DEBUG, handlers=[handler])
        logging.getLogger("asyncio").setLevel(logging.WARNING)
    else:
        logging.disable(logging.WARNING)


def main():
    options = _parse()
    replaying = options.replay is not None
    _set_up_logging(replaying)
    seeds = [options.replay] if replaying else range(options.first, options.first + options.count)
    if options.without and not replaying:
        seeds = [seed for seed in seeds if plot_of(seed) is REGRESSIONS[options.without].plot]
    without = f" --without {options.without}" if options.without else ""
    failures = 0
    gc.freeze()
    with REGRESSIONS[options.without].take_out() if options.without else nullcontext():
        for seed in seeds:
            if violation := play(plot_of(seed), seed):
                failures += 1
                print(f"Seed {seed} ({plot_of(seed).__name__}): {violation}")
                print(f"  Replay it: {COMMAND} --replay {seed}{without}")
                if options.without:
                    return 1
    print(f"{len(seeds) - failures} of {len(seeds)} histories hold")
    return 1 if failures else 0


if __name__ == "__main__":
    # The order of a set of strings depends on this variable, and a history may depend on that order.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.exit(main())
