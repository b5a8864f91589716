"""The name under which a run keeps its table on servers that outlive it."""

import json
import socket
from pathlib import Path

from shoal.errors import _require_version
from shoal.sparse.service import Servers
from shoal.training import RunFolder
from shoal.writing import write_text

_VERSION = 1


class Namespace:
    """The host and the folder. The folder records it, so that another host can free the table."""

    def __init__(self, folder: str) -> None:
        self.name = f"{socket.gethostname()}:{folder}"
        self._run = RunFolder(folder)
        self._record = self._run.namespace

    def earlier(self) -> str | None:
        """That of an attempt that did not free its table."""
        try:
            fields = json.loads(self._record.read_bytes())
            _require_version(self._record, fields["version"], _VERSION)
            folder = Path(fields["namespace"].partition(":")[2])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        # This folder may be a copy of one that is still training.
        is_copy = (folder / self._record.name).exists() and not folder.samefile(self._run.path)
        return None if is_copy else fields["namespace"]

    def claim(self, servers: Servers) -> None:
        self.free(servers)
        with self._run.writing():
            self._run.path.mkdir(parents=True, exist_ok=True)
            write_text(self._record, json.dumps({"version": _VERSION, "namespace": self.name}))

    def free(self, servers: Servers) -> None:
        for name in {self.name, self.earlier() or self.name}:
            servers._drop(name)
        with self._run.writing():
            self._record.unlink(missing_ok=True)
