"""One class for each way in which a request to the API server can fail, so that callers compare no status numbers."""

from provisioner.kube.api.resources import Resource


class ApiError(Exception):
    """A request failed. `transient` says whether the same request may succeed later without anybody's help."""

    transient = False

    def __init__(self, verb: str, resource: Resource, status: int, detail: str, namespace: str = "") -> None:
        self.verb = verb
        self.resource = resource
        self.status = status
        self.detail = detail
        self.namespace = namespace
        super().__init__(self._message())

    @property
    def request(self) -> str:
        """The request in the words of RBAC, such as `list leases.coordination.k8s.io in namespace csi`."""
        scope = f" in namespace {self.namespace}" if self.namespace else ""
        return f"{self.verb} {self.resource.qualified}{scope}"

    def _message(self) -> str:
        status = f" (HTTP {self.status})" if self.status else ""
        return f"Cannot {self.request}: {self.detail}{status}"


class NoAnswer(ApiError):
    """No answer arrived, or none that could be read. A write may have happened all the same."""

    transient = True


class Untrusted(NoAnswer):
    """The server's certificate could not be verified, so nothing was sent."""


class ServerError(ApiError):
    """A status of 500 or more. A write may have happened all the same."""

    transient = True


class WebhookFailed(ServerError):
    """An admission webhook gave no verdict, and its failure policy therefore refuses the request."""


class Rejected(ApiError):
    """A status below 500: the server has changed nothing."""


class Unauthorized(Rejected):
    """The credentials were not accepted. They may have expired, and are read again."""

    transient = True


class Forbidden(Rejected):
    """RBAC, a quota or an admission policy refuses the request."""

    def _message(self) -> str:
        # The status is the same for all three, and only the authorizer's message says "cannot".
        if " cannot " in self.detail:
            return f"No permission to {self.request}. Grant it in the RBAC role ({self.detail})"
        return super()._message()


class NotFound(Rejected):
    """The object, its namespace or its kind does not exist."""


class Conflict(Rejected):
    """The object already exists, or has changed since it was read."""

    transient = True


class Expired(Rejected):
    """A resourceVersion or a continue token is too old, so the list must start again."""

    transient = True


class Invalid(Rejected):
    """The object failed validation, or a test in a JSON patch did not hold."""


class TooManyRequests(Rejected):
    """The server is shedding load."""

    transient = True


_BY_STATUS: dict[int, type[ApiError]] = {
    0: NoAnswer,
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Expired,
    422: Invalid,
    429: TooManyRequests,
}


def api_error(verb: str, resource: Resource, status: int, detail: str, namespace: str = "") -> ApiError:
    """The error of the class that stands for this HTTP status. Status 0 means that there was no answer."""
    # Only the API server's message tells this from its other internal errors.
    if status == 500 and "failed calling webhook" in detail:
        return WebhookFailed(verb, resource, status, detail, namespace)
    other = ServerError if status >= 500 else Rejected
    return _BY_STATUS.get(status, other)(verb, resource, status, detail, namespace)
