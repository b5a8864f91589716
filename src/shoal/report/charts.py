"""Line charts and heat maps, as HTML with inline SVG. Every label is escaped here."""

import base64
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.report.history import Points

_WIDTH, _HEIGHT, _TOP, _BOTTOM = 480, 250, 10, 38
_CHARACTER = 9
"""The width of a digit of a label, in the widest of the usual fonts."""
_COLOURS = 8
_RAMP = np.array([(33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43)])


class Line(NamedTuple):
    label: str
    points: Points
    colour: int = 0
    """Its number in the page's palette; -1 is a dashed guide."""
    dots: bool = False


def figure(value: float, digits: int = 4) -> str:
    """Write a number with so many digits, and a letter for thousands and above."""
    value = float(f"{value:.{digits}g}")  # So that 999,999 is 1M, and not 1000k.
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.{digits}g}{letter}"
    return f"{value:.{digits}g}"


def duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (600, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / (60 if unit == 'min' else size):.4g} {unit}"
    return f"{1000 * seconds:.4g} ms"


class _Axis:
    """Maps values to pixels, with round ticks."""

    pixels: tuple[float, float]
    """Where its two ends are drawn, which depends on how wide the labels are."""

    def __init__(self, values: Sequence[float], log: bool = False) -> None:
        low, high = min(values), max(values)
        self._log = log and low > 0 and high > 20 * low
        if self._log:
            self._low, self._high = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = 1 + (self._high - self._low) // 7
            self.ticks = [10.0**power for power in range(self._low, self._high + 1, stride)]
            return
        if high - low <= 1e-3 * abs(high):
            margin = abs(high) / 10 or 1
            low, high = low - margin * (low != 0), high + margin
        unit = 10 ** math.floor(math.log10((high - low) / 6))
        stride = next(unit * m for m in (1, 2, 5, 10, 20) if unit * m * 6 >= high - low)
        first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
        self._low, self._high = first * stride, last * stride
        self.ticks = [number * stride for number in range(first, last + 1)]

    def labels(self) -> dict[float, str]:
        return {tick: figure(tick, 6) for tick in self.ticks}

    def __call__(self, value: float) -> float:
        share = ((math.log10(value) if self._log else value) - self._low) / (self._high - self._low)
        return round(self.pixels[0] + share * (self.pixels[1] - self.pixels[0]), 1)


def card(title: str, body: str, note: str = "", wide: bool = False) -> str:
    note = f"<p>{escape(note)}</p>" if note else ""
    return f"<section{' class=wide' * wide}><h2>{escape(title)}</h2>{body}{note}</section>"


def _class(colour: int) -> str:
    return "guide" if colour < 0 else f"c{colour % _COLOURS}"


def key(entries: Sequence[tuple[str, int]]) -> str:
    items = (f'<li><i class="{_class(c)}"></i>{escape(label)}</li>' for label, c in entries)
    return f'<ul class="key">{"".join(items)}</ul>'


def line_chart(
    lines: Sequence[Line], across: str = "step", log: bool = False, from_zero: bool = False
) -> str:
    """Draw the lines, if any has points. `log` applies only to values that span a wide range."""
    if not (lines := [line for line in lines if line.points]):
        return ""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x, y = _Axis([*xs, *[0, 5] * (across == "step")]), _Axis([*ys, *[0] * from_zero], log)
    overhang, widest = (_CHARACTER * max(map(len, axis.labels().values())) for axis in (x, y))
    left, right = max(widest + 10, overhang / 2), _WIDTH - overhang / 2 - 4
    x.pixels, y.pixels = (left, right), (_HEIGHT - _BOTTOM, _TOP)
    parts = [f'<text x="{(left + right) / 2}" y="{_HEIGHT - 5}">{escape(across)}</text>']
    for tick, label in y.labels().items():
        parts.append(f'<path class="grid" d="M{left} {y(tick)}H{right}"/>')
        parts.append(f'<text class="y" x="{left - 6}" y="{y(tick) + 4}">{label}</text>')
    for tick, label in x.labels().items():
        parts.append(f'<text x="{x(tick)}" y="{_HEIGHT - _BOTTOM + 17}">{label}</text>')
    for line in lines:
        path = " ".join(f"{x(a)},{y(b)}" for a, b in line.points)
        parts.append(f'<g class="{_class(line.colour)}"><polyline points="{path}"/>')
        for a, b in line.points if len(line.points) <= (60 if line.dots else 1) else ():
            hint = f"{escape(line.label)}: {figure(b)} at {a:g}"
            parts.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="3"><title>{hint}</title></circle>')
        parts.append("</g>")
    legend = key([(line.label, line.colour) for line in lines if line.label])
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>{legend}'


def shares_bar(label: str, shares: Sequence[float]) -> str:
    cells = (
        f'<b class="c{place}" style="flex:{share:.4f}">{f"{share:.0%}" * (share > 0.07)}</b>'
        for place, share in enumerate(shares)
    )
    return f'<h3>{escape(label)}</h3><div class="bar">{"".join(cells)}</div>'


def heat_map(label: str, values: NDArray[Any], square: bool = False) -> str:
    """Draw (rows, columns) values from -1, which is blue, through white to 1, in red."""
    stops = np.linspace(-1, 1, len(_RAMP))
    pixels = np.stack([np.interp(values, stops, channel) for channel in _RAMP.T], -1)
    rows = np.pad(pixels.astype(np.uint8).reshape(len(values), -1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes(), 1), b"IEND")
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    image = f'<img{" class=square" * square} alt="{escape(label)}" src="{source}">'
    return f"<figure>{image}<figcaption>{escape(label)}</figcaption></figure>"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(header, "th")}{body}</table></div>'
