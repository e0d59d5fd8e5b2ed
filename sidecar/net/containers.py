"""What a refusal from loopback means inside a container, where it is the commonest first mistake."""

import ipaddress
import os

from sidecar.core.network import Address

MARKER_FILES = ("/.dockerenv", "/run/.containerenv")  # Docker's and Podman's


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".") == "localhost"
    return address.is_loopback or address.is_unspecified


def refusal_hint(upstream: Address) -> str:
    """Empty if the system's own error says all that is known."""
    if not _is_local(upstream.host):
        return ""
    if "KUBERNETES_SERVICE_HOST" in os.environ:  # a pod's containers share loopback, so the address is sound
        return (
            f"nothing in this pod listens on {upstream}: the service is starting or has stopped, "
            "or it binds another port, or only the pod's address"
        )
    if any(map(os.path.exists, MARKER_FILES)):
        return (
            f"{upstream.host} is this container itself, unless it shares a network: for a service in another "
            f"container write http://ITS_NAME:{upstream.port}, and for one on the host "
            f"http://host.docker.internal:{upstream.port}"
        )
    return ""
