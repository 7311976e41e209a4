"""Which proxy leads to the API server, by the rules of client-go.

Python's own rules know no address ranges, and a cluster's NO_PROXY usually names its Service range.
"""

import ipaddress
import os
from urllib.parse import SplitResult, urlsplit

from provisioner.errors import UsageError


def proxy_for(server: str, proxy_url: str = "") -> str | None:
    """A kubeconfig's `proxy_url` comes before the environment, and has no exceptions."""
    if proxy_url:
        return _checked(proxy_url, "The kubeconfig's proxy-url")
    url = urlsplit(server)
    variable = f"{url.scheme.upper()}_PROXY"
    proxy = _from_environment(variable)
    if not proxy or _is_exempt(url):
        return None
    return _checked(proxy if "://" in proxy else f"http://{proxy}", variable)


def _from_environment(variable: str) -> str:
    return os.environ.get(variable) or os.environ.get(variable.lower(), "")


def _checked(proxy: str, source: str) -> str:
    """The error does not quote the URL, which may hold a password."""
    try:
        url = urlsplit(proxy)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return proxy
    except ValueError:
        pass
    raise UsageError(f"{source} is not like http://host:3128 or https://host:3128. SOCKS proxies are not supported.")


def _is_exempt(server: SplitResult) -> bool:
    host = server.hostname or ""
    port = server.port or (443 if server.scheme == "https" else 80)
    entries = ["127.0.0.0/8", "::1", *_from_environment("NO_PROXY").lower().split(",")]
    return host == "localhost" or any(_matches(entry.strip(), host, port) for entry in entries)


def _matches(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, an address range, or an address or domain with an optional port."""
    if entry == "*":
        return True
    name, colon, entry_port = entry.rpartition(":")
    if not colon or (":" in name and not name.endswith("]")):  # The colons are those of an IPv6 address.
        name = entry
    elif entry_port != str(port):
        return False
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return _in_domain(host, name)
    try:
        return address in ipaddress.ip_network(name.strip("[]"), strict=False)
    except ValueError:
        return False


def _in_domain(host: str, domain: str) -> bool:
    """`example.com` stands for itself and its subdomains; `.example.com` and `*.example.com` only for the latter."""
    if domain.startswith((".", "*.")):
        return host.endswith(domain.removeprefix("*"))
    return bool(domain) and (host == domain or host.endswith(f".{domain}"))
