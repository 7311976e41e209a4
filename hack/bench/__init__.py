"""Measures the sidecar and the subcommands from outside, on a real etcd and API server or on a dump.

make bench ARGS="--quick"
make bench ARGS="small large --peer /path/to/other-sidecar --json results.json --chart chart.svg"
"""


class BenchError(Exception):
    """A measurement cannot be made, or would not mean what it says."""
