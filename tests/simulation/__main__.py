"""Runs seeded histories of the sidecar, and says how to replay each that fails."""

import argparse
import gc
import logging
import os
import sys
import time
from contextlib import nullcontext

from tests.simulation.history import play
from tests.simulation.plots import PLOTS, histories_of
from tests.simulation.regressions import REGRESSIONS

COMMAND = "python -m tests.simulation"


class _VirtualTime(logging.Formatter):
    def formatTime(self, record, datefmt=None):
        return f"{time.monotonic():9.3f}"


def _parse():
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument("plots", nargs="*", metavar="PLOT", help="the plots to play (default: all)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--times", type=int, default=1, help="play this many times as many seeds as `make test`")
    parser.add_argument("--replay", type=int, metavar="SEED", help="play one seed, and print all that happens")
    parser.add_argument("--without", choices=REGRESSIONS, help="take a fix out, and stop at the first failure")
    options = parser.parse_args()
    options.plots = options.plots or ([REGRESSIONS[options.without].plot] if options.without else list(PLOTS))
    if unknown := [name for name in options.plots if name not in PLOTS]:
        parser.error(f"There is no plot {unknown[0]}. These exist: {', '.join(PLOTS)}")
    return options


def _seeds(options, name):
    if options.replay is not None:
        return [options.replay]
    return range(options.first, options.first + options.times * histories_of(name))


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
    _set_up_logging(options.replay is not None)
    histories = [(name, seed) for name in options.plots for seed in _seeds(options, name)]
    without = f" --without {options.without}" if options.without else ""
    failures = 0
    gc.freeze()
    with REGRESSIONS[options.without].take_out() if options.without else nullcontext():
        for name, seed in histories:
            if violation := play(PLOTS[name], seed):
                failures += 1
                print(f"Seed {seed} of {name}: {violation}")
                print(f"  Replay it: {COMMAND} {name} --replay {seed}{without}")
                if options.without:
                    return 1
    print(f"{len(histories) - failures} of {len(histories)} histories hold")
    return 1 if failures else 0


if __name__ == "__main__":
    # The order of a set of strings depends on this variable, and a history may depend on that order.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.exit(main())
