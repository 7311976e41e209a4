"""From a subcommand's flags to the cluster that it talks to."""

import argparse

from provisioner.kube import config


def config_from(arguments: argparse.Namespace) -> config.Config:
    """Reads the flags of `Parser.add_cluster_flags`."""
    return config.for_command(arguments.kubeconfig, arguments.context, arguments.as_user)
