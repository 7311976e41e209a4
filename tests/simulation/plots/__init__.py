"""The kinds of history. A plot is a public coroutine function in one of these modules, and a seed makes its choices.

`chaos` mixes all faults at random. Each other plot sets up one kind of trouble that chance would seldom bring about.
"""

import inspect

from tests.simulation.plots import absent_driver, chaos, copies, kept_disks, leaks, load, pages, topology

PLOTS = {
    name: plot
    for module in (chaos, absent_driver, copies, kept_disks, leaks, load, pages, topology)
    for name, plot in inspect.getmembers(module, inspect.iscoroutinefunction)
    if plot.__module__ == module.__name__ and not name.startswith("_")
}
_MORE_HISTORIES = {
    "chaos": 250,
    "disk_is_kept_beside_a_paused_sidecar": 12,
    "disk_is_kept_during_a_roll_back": 8,
    "entry_gets_the_policy_delete": 8,
}


def histories_of(name):
    """How many seeds `make test` plays. They must reach each combination that the plot makes with `World.vary`."""
    return _MORE_HISTORIES.get(name, 6)
