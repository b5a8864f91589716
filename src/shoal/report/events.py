"""Scalars for TensorBoard."""

import io
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.errors import OpError
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.summary.writer.record_writer import RecordWriter

from shoal.report.history import scalars

_FRAME_BYTES = 16


def _rewind(path: Path, step: int) -> bool:
    """Cut off the events after `step`, and a torn one. Returns whether any scalars are left."""
    reader, kept, has_scalars = PyRecordReader_New(str(path)), 0, False
    with suppress(OpError, DecodeError):
        while (
            reader.GetNext() is None and (event := Event.FromString(reader.record())).step <= step
        ):
            kept += len(reader.record()) + _FRAME_BYTES
            has_scalars |= event.HasField("summary")
    os.truncate(path, kept)
    return has_scalars


class Events:
    """An attempt's file. Earlier ones lose their events after `start`, which come again.

    TensorBoard's own writer is not used, because a full disk ends its thread.
    """

    def __init__(self, folder: Path, start: int) -> None:
        last_kept = start or -1  # Without a checkpoint, step 0 comes again too.
        for earlier in sorted(folder.glob("events.out.tfevents.*.shoal"), reverse=True):
            if not earlier.is_symlink() and _rewind(earlier, last_kept):
                break
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.shoal"
        self._pending = io.BytesIO()
        self._add(file_version="brain.Event:2")
        # This tells a TensorBoard that is running of the restart.
        self._add(step=last_kept + 1, session_log=SessionLog(status=SessionLog.START))

    def _add(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._pending).write(event.SerializeToString())

    def add(self, line: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=x) for name, x in scalars(line).items()]
        self._add(step=line["step"], summary=Summary(value=values))

    def flush(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            file.write(self._pending.getvalue())
        self._pending = io.BytesIO()
