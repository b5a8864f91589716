"""Where a token is needed, and where it may travel."""

import ipaddress
import socket

from shoal.errors import ShoalError
from shoal.sparse.service.wire import TOKEN_VARIABLE


def _addresses(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def is_loopback(host: str) -> bool:
    found = _addresses(host)
    return bool(found) and all(ipaddress.ip_address(address).is_loopback for address in found)


def require_guarded(host: str, token: str | None, tls: bool, insecure: bool) -> None:
    """Refuse to listen beyond loopback without a token, or for one that comes in the clear."""
    if not _addresses(host):
        raise ShoalError(f"--host {host} is not an address; use one of this machine's.")
    if is_loopback(host):
        return
    if not token:
        raise ShoalError(
            f"--host {host} can be reached from other machines, so it needs a token; set "
            f"{TOKEN_VARIABLE} or give --token-file, here and to its clients."
        )
    if not (tls or insecure):
        raise ShoalError(
            f"--host {host} can be reached from other machines, whose token would travel in the "
            "clear; give --tls-cert and --tls-key, or --insecure on a network that you trust."
        )
