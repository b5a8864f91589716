"""Scalars for TensorBoard: protocol buffers, in records with CRC-32C checksums."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_TABLE = [_crc_of_byte(byte) for byte in range(256)]
# An event starts with its time and step. Ours pad the step, to be read back at a fixed place.
_STEP = slice(10, 17)


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)


def _varint(value: int, size: int = 0) -> bytes:
    size = size or max(1, -(-value.bit_length() // 7))
    return bytes(value >> 7 * place & 0x7F | 0x80 * (place < size - 1) for place in range(size))


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _rewind(path: Path, step: int) -> None:
    with path.open("rb+") as file:
        kept, size = 0, path.stat().st_size
        while (end := kept + 16 + int.from_bytes(file.read(12)[:8], "little")) <= size:
            digits = file.read(end - kept - 12)[_STEP]
            if sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits)) > step:
                break
            kept = end
        file.truncate(kept)


class Events:
    """An attempt's file. Earlier ones lose their events after `start`, which come again."""

    def __init__(self, folder: Path, start: int) -> None:
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.shoal"):
            _rewind(earlier, start)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.shoal"
        self._pending = bytearray()
        self._add(0, _field(3, b"brain.Event:2"))
        self._add(start + 1, _field(7, b"\x08\x01"))  # Tells a running TensorBoard of the restart.

    def _add(self, step: int, what: bytes) -> None:
        event = struct.pack("<BdB", 0x09, time.time(), 0x10) + _varint(step, 7) + what
        length = struct.pack("<Q", len(event))
        self._pending += length + _checksum(length) + event + _checksum(event)

    def add(self, line: Mapping[str, Any]) -> None:
        values = (
            _field(1, _field(1, name.encode()) + struct.pack("<Bf", 0x15, value))
            for name, value in line.items()
            if name != "step" and isinstance(value, int | float) and abs(value) < 3e38
        )
        self._add(line["step"], _field(5, b"".join(values)))

    def flush(self) -> None:
        with self._path.open("ab") as file:
            file.write(self._pending)
        self._pending.clear()
