"""Says what is wrong with TLS between here and a server. gRPC only says that it cannot connect."""

import socket
import ssl
from urllib.parse import urlsplit

_PROBE_SECONDS = 1.0


def tls_fault(location: str, roots: bytes | None) -> str | None:
    """Return what a handshake finds wrong, or None if the network or the server fails."""
    server, wants_tls = urlsplit(location), location.startswith("grpc+tls")
    try:
        trusted = roots.decode("ascii", "ignore") if wants_tls and roots is not None else None
        context = ssl.create_default_context(cadata=trusted)
    except ssl.SSLError:
        return "SHOAL_TLS_CA or tls_ca holds no certificate; name a PEM file"
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((server.hostname, server.port or 0), _PROBE_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=server.hostname).close()
    except ssl.SSLCertVerificationError as error:
        if wants_tls:
            return (
                f"{error.verify_message.rstrip('.')}; use a name that its certificate has, and "
                "have SHOAL_TLS_CA name the certificate that signed that one"
            )
    except OSError as error:
        is_plain = getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
        if wants_tls and is_plain:
            return "it does not speak TLS; start it with --tls-cert, or leave tls:// out"
        return None
    return None if wants_tls else "it speaks only TLS; put tls:// before its address"
