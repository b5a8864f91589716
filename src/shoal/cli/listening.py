"""The options that shoal serve and shoal score share."""

import os
from dataclasses import dataclass
from pathlib import Path

from shoal.data import read_text
from shoal.errors import ShoalError, _require_at_least
from shoal.sparse.service import TOKEN_VARIABLE, checked_token


@dataclass(frozen=True, kw_only=True)
class Listening:
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token and TLS."""
    port: int = 8815
    """The port to listen on; 0 takes any free one."""
    token_file: str | None = None
    """A file with the secret that clients must show. By default, that in SHOAL_TOKEN."""
    tls_cert: str | None = None
    """A PEM certificate, to serve TLS with."""
    tls_key: str | None = None
    """The PEM private key of --tls-cert."""
    insecure: bool = False
    """Let the token travel without TLS beyond loopback."""
    max_request_mb: int = 256
    """The largest request or reply, in MiB. Shoal's client splits larger ones."""
    threads: int | None = None
    """Threads that work on one large request. By default, one for each core."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--threads": self.threads})
        if not 0 <= self.port < 65536:
            raise ShoalError(f"--port is {self.port}; use 0 to 65535.")
        if not 1 <= self.max_request_mb < 2048:
            raise ShoalError(f"--max-request-mb is {self.max_request_mb}; use 1 to 2047.")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ShoalError("TLS needs a certificate and its key; give --tls-cert and --tls-key.")

    def token(self) -> str | None:
        if self.token_file is None:
            return checked_token(os.environ.get(TOKEN_VARIABLE))
        if token := checked_token(read_text(Path(self.token_file), 4096)):
            return token
        raise ShoalError(f"--token-file {self.token_file} is empty; put a secret in it.")
