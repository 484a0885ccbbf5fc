"""Draws docs/speed.svg from the table in docs/benchmarks.md, so that the two cannot disagree."""

import math
import re
from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
TABLE, CHART = DOCS / "benchmarks.md", DOCS / "speed.svg"

_CHARACTER_WIDTH, _ROW_HEIGHT = 7, 22
_DOUBLING_WIDTH = 140  # on a log scale, a gain and a loss of one size look alike
_FASTER, _SLOWER = "#2a6fb0", "#c8452d"


class Row(NamedTuple):
    model: str
    label: str
    ratio: str
    target: str


def measured_rows(page: str) -> list[Row]:
    """Returns the rows of the page's first table that have a ratio."""
    lines = dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    header, _, *body = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines)
    )
    rows, model = [], ""
    for values in body:
        cells = dict(zip(header, values, strict=True))
        model = cells["Model"] or model
        if ratio := _ratio(cells["Speed ratio"]):
            label = f"{cells['Case']}: {cells['Unit']}"
            rows.append(Row(model, label, ratio, _ratio(cells["Target"])))
    return rows


def draw(rows: list[Row]) -> str:
    """Returns the chart as SVG, with no bar over a label."""
    offsets = [0, *(_offset(ratio) for row in rows for ratio in (row.ratio, row.target) if ratio)]
    labels_x = 20 + _CHARACTER_WIDTH * max(len(row.model) for row in rows)
    even_x = labels_x + _CHARACTER_WIDTH * max(len(row.label) for row in rows) - min(offsets)
    width, height = even_x + max(offsets) + 70, (len(rows) + 3) * _ROW_HEIGHT
    legend = "Speed against vLLM, on a log scale. Ticks are targets."
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>', _text(10, 20, legend)]
    for index, row in enumerate(rows):
        top = (index + 2) * _ROW_HEIGHT
        if not index or row.model != rows[index - 1].model:
            shapes.append(_text(10, top + 12, row.model))
        shapes += [_text(labels_x, top + 12, row.label), *_bar(row, even_x, top)]
    shapes.append(f'<path d="M{even_x} {1.5 * _ROW_HEIGHT}V{height - 12}" stroke="gray"/>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def _bar(row: Row, even_x: int, top: int) -> list[str]:
    end = even_x + _offset(row.ratio)
    left, right = sorted((end, even_x))
    shapes = [
        f'<rect x="{left}" y="{top}" width="{right - left}" height="15" '
        f'fill="{_SLOWER if end < even_x else _FASTER}"/>'
    ]
    if row.target:
        right = max(right, tick := even_x + _offset(row.target))
        shapes.append(f'<path d="M{tick} {top - 2}v19" stroke="black" stroke-width="2"/>')
    return [*shapes, _text(right + 6, top + 12, row.ratio)]


def _ratio(cell: str) -> str:
    """Returns a cell's ratio without its markup, or an empty string."""
    found = re.search(r"[\d.]+x", cell)
    return found[0] if found else ""


def _offset(ratio: str) -> int:
    return round(_DOUBLING_WIDTH * math.log2(float(ratio.removesuffix("x"))))


def _text(x: int, y: int, words: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(words)}</text>'


if __name__ == "__main__":
    CHART.write_text(draw(measured_rows(TABLE.read_text())))
