"""Names the Secret that a failing call to the driver needs. The driver's error seldom does, and we read no Secrets."""

from provisioner.diagnose.reports import Problem
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.kube.api.types import Reference, Volume
from provisioner.volumes.pv import DELETION_SECRET


def deletion_secret(volume: Volume) -> Reference:
    notes = volume.metadata.annotations
    return Reference(
        namespace=notes.get(f"{DELETION_SECRET}namespace", ""), name=notes.get(f"{DELETION_SECRET}name", "")
    )


def with_secret(state: ClusterState, problem: Problem, secret: Reference | None) -> Problem:
    if secret is None or not secret.name:
        return problem
    summary = f"{problem.summary} The driver gets its credentials from the Secret {secret.namespace}/{secret.name}"
    namespace = state.namespaces.get(secret.namespace)
    if namespace is None and state.knows("Namespace"):
        fate = state.absent("Namespace")
    elif namespace and namespace.metadata.deletion_timestamp:
        fate = "is being deleted"
    else:
        return problem._replace(summary=f"{summary}.", remedy=f"{problem.remedy} Check that Secret too.")
    return Problem(
        f"{summary}, whose namespace {fate}.",
        f"Create the namespace {secret.namespace} again, with the Secret {secret.name} in it.",
        f"The PV needs a Secret whose namespace {fate}.",
    )
