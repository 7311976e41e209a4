"""The value of --feature-gates."""

from collections.abc import Iterable, Mapping

from provisioner.cli.values import boolean

GATES = {
    "Topology": True,
    "VolumeAttributesClass": True,
    "CrossNamespaceVolumeDataSource": False,
    "ReleaseLeaderElectionOnExit": False,
}
ALL_ALPHA = "AllAlpha"  # The default of the gates that are off.
# Those of older Go sidecars, and those that the Go sidecar takes only because its libraries declare them.
_IDLE = """
    HonorPVReclaimPolicy CSIStorageCapacity AllBeta ContextualLogging LoggingAlphaOptions LoggingBetaOptions
    APIResponseCompression APIServerIdentity APIServingWithRoutine AllowParsingUserUIDFromCertAuth
    AllowUnsafeMalformedObjectDeletion CBORServingAndStorage ComponentFlagz ComponentStatusz
    ConcurrentWatchObjectDecode ConstrainedImpersonation CoordinatedLeaderElection DeclarativeValidationBeta
    DetectCacheInconsistency ListFromCacheSnapshot ManifestBasedAdmissionControlConfig NativeHistograms OpenAPIEnums
    RemoteRequestHeaderUID ShardedListAndWatch SizeBasedListCostEstimate StorageVersionAPI StorageVersionHash
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthenticationConfigurationJWKSMetrics
    TokenRequestServiceAccountUIDValidation UnauthenticatedHTTP2DOSMitigation UnknownVersionInteroperabilityProxy
    WatchCacheInitializationPostStartHook WatchList
"""
IDLE_GATES = tuple(_IDLE.split())
_KNOWN = frozenset((*GATES, ALL_ALPHA, *IDLE_GATES))


def read_gates(text: str) -> dict[str, bool]:
    """A gate that we do not know may be switched off: the Go sidecar gains gates, and we lack their features anyway."""
    gates = {}
    for setting in filter(str.strip, text.split(",")):
        name, _, value = (word.strip() for word in setting.partition("="))
        enabled = boolean(value)
        if enabled and name not in _KNOWN:
            raise ValueError(f"one of {', '.join(GATES)} as NAME=true or NAME=false. Any other gate must be false")
        gates[name] = enabled
    return gates


def gates_from(flags: Iterable[Mapping[str, bool]]) -> dict[str, bool]:
    given = {name: value for gates in flags for name, value in gates.items()}
    all_alpha = given.get(ALL_ALPHA, False)
    return {name: default or all_alpha for name, default in GATES.items()} | given


def gate_warnings(gates: Iterable[str]) -> list[str]:
    """One for each unknown gate, since it may be a misspelling of one that the operator wants off."""
    return [
        f"The feature gate {name[:100]!r} is unknown, and is ignored. The gates are {', '.join(GATES)}."
        for name in gates
        if name not in _KNOWN
    ]
