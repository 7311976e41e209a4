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


def histories_of(name):
    """How many seeds `make test` plays. A plot of one kind of trouble has few choices, so a few seeds try them."""
    return 300 if name == "chaos" else 6
