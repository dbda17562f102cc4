"""Draw the speed-ups of one or more runs: `python -m benchmarks.chart RUN.json ... > chart.svg`."""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from benchmarks import groups
from benchmarks.table import TIMES

_WIDTH, _LINE = 900, 20
_LABELS, _LEFT, _RIGHT = 380, 395, 740
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #222 }
.title { font-weight: 600 } .faint { fill: #666 } line { stroke: #ddd } .even { stroke: #222 }
.faster { fill: #2a72b5 } .slower { fill: #d9730d }
"""


def speed_ups(runs: Iterable[dict]) -> dict[str, list[dict]]:
    """By group title, the rows that have a ratio. A later run's row replaces an earlier one's."""
    found: dict[str, dict[str, dict]] = {}
    for run in runs:
        for name, rows in run["groups"].items():
            group = groups.load(name)
            for row in rows:
                if row["speed_up"] and not group.as_cost:
                    found.setdefault(group.title, {})[row["name"]] = row
    return {title: list(rows.values()) for title, rows in found.items()}


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return (
        f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" class="{style}">{escape(words)}</text>'
    )


def draw(sections: dict[str, list[dict]]) -> Iterator[str]:
    # On a scale of doublings, a loss looks as large as the same gain.
    doublings = [math.log2(row["speed_up"]) for rows in sections.values() for row in rows]
    low, high = math.floor(min(-1, *doublings)), math.ceil(max(1, *doublings))
    height = (len(doublings) + len(sections) + 3) * _LINE

    def x_of(doubling: float) -> float:
        return round(_LEFT + (doubling - low) / (high - low) * (_RIGHT - _LEFT), 1)

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}">'
    yield f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>'
    yield _text(x_of((low + high) / 2), _LINE, "The fastest peer's time over ours", "middle")
    for tick in range(low, high + 1):
        x, style = x_of(tick), "" if tick else "even"
        yield f'<line x1="{x}" x2="{x}" y1="{2.3 * _LINE}" y2="{height - 10}" class="{style}"/>'
        yield _text(x, 2 * _LINE, f"{2.0**tick:g}{TIMES}", "middle", "faint")
    y = 2 * _LINE
    for title, rows in sections.items():
        yield _text(_LABELS, y := y + _LINE, title, "end", "title")
        for row in rows:
            ratio = row["speed_up"]
            left, right = sorted((x_of(0), x_of(math.log2(ratio))))
            yield _text(_LABELS, y := y + _LINE, row["name"], "end")
            yield (
                f'<rect x="{left}" y="{y - 11}" width="{right - left:.1f}" height="14" '
                f'class="{"faster" if ratio >= 1 else "slower"}"/>'
            )
            yield _text(right + 6, y, f"{ratio:.2f}{TIMES} {row['peer']}")
    yield "</svg>"


if __name__ == "__main__":
    sections = speed_ups(json.loads(Path(path).read_text()) for path in sys.argv[1:])
    if not sections:
        sys.exit("Name at least one file from `python -m benchmarks --json FILE` with a ratio.")
    print(*draw(sections), sep="\n")
