"""The value of --feature-gates."""

from collections.abc import Iterable, Mapping

from provisioner.cli.goflags import boolean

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


def read_gates(text: str) -> dict[str, bool]:
    gates = {}
    for part in filter(None, (part.strip() for part in text.split(","))):
        name, _, value = (word.strip() for word in part.partition("="))
        if name not in (*GATES, ALL_ALPHA, *IDLE_GATES):
            raise ValueError(f"NAME=true or NAME=false, where NAME is one of {', '.join(GATES)}")
        gates[name] = boolean(value)
    return gates


def gates_from(flags: Iterable[Mapping[str, bool]]) -> dict[str, bool]:
    given = {name: value for gates in flags for name, value in gates.items()}
    return {name: default or given.get(ALL_ALPHA, False) for name, default in GATES.items()} | given
