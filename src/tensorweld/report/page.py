"""A report as one HTML page, with no scripts and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from tensorweld.printable import printable
from tensorweld.report import text
from tensorweld.report.drawing import draw_rows
from tensorweld.report.records import (
    Boundary,
    KernelReport,
    ValueRef,
    lesser_names,
    order_of,
    outline,
    speed,
    title,
    work,
)


def format_page(
    headline: str,
    remarks: Sequence[str],
    kernels: Sequence[KernelReport],
    boundaries: Sequence[Boundary],
) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    notes = "".join(f'<p class="dim">{_safe(line)}</p>' for line in remarks)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Fusion report</title><style>\n{style}</style></head><body>\n"
        f"<h1>Fusion report</h1><p>{headline}.</p>{notes}\n"
        f"{_summary(kernels)}\n<h2>Kernels, in the order they run</h2>\n"
        f"{_graph(kernels, boundaries)}\n</body></html>\n"
    )


def _safe(words: str) -> str:
    return escape(printable(words))


def _link(position: int) -> str:
    return f'<a href="#kernel-{position}">{position}</a>'


def _weight(kernels: Sequence[KernelReport]) -> list[float]:
    """Each kernel's share of the time, or before profiling of the memory traffic."""
    timed = any(kernel.seconds for kernel in kernels)
    amounts = [(kernel.seconds or 0) if timed else kernel.bytes_moved for kernel in kernels]
    total = sum(amounts) or 1
    return [amount / total for amount in amounts]


def _bar(share: float, longest: float) -> str:
    length = share / longest if longest else 0
    return f'<span class="bar"><i style="width:{length:.1%}"></i></span> {share:.1%}'


def _summary(kernels: Sequence[KernelReport]) -> str:
    """The kernels grouped by name, costliest first."""
    groups: dict[str, list[int]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        groups[title(kernel)].append(position)
    if len(kernels) < 2:
        return ""
    weights, timed = _weight(kernels), any(kernel.seconds for kernel in kernels)
    shares = {name: sum(weights[n] for n in members) for name, members in groups.items()}
    longest = max(shares.values())
    headings = ["Kernels", "Count", "First", "Work", "Moved"]
    headings += ["Time", "GFLOP/s", "GB/s", "Share of time"] if timed else ["Share of traffic"]
    rows = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for name in sorted(groups, key=lambda name: -shares[name]):
        group = [kernels[position] for position in groups[name]]
        flops, moved = sum(k.flops for k in group), sum(k.bytes_moved for k in group)
        cells = [_safe(name), str(len(kernels)), _link(groups[name][0])]
        cells += [text.quantity(flops, "FLOP"), text.quantity(moved, "B")]
        if timed:
            seconds = sum(kernel.seconds or 0 for kernel in group)
            rates = [
                f"{amount / seconds / 1e9:.1f}" if seconds else "" for amount in (flops, moved)
            ]
            cells += [text.duration(seconds), *rates]
        rows.append("".join(f"<td>{cell}</td>" for cell in [*cells, _bar(shares[name], longest)]))
    return f'<div class="wide"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _graph(kernels: Sequence[KernelReport], boundaries: Sequence[Boundary]) -> str:
    after: dict[int | None, list[Boundary]] = defaultdict(list)
    for boundary in boundaries:
        after[boundary.producer].append(boundary)
    writers = {x.name: n for n, kernel in enumerate(kernels) for x in kernel.outputs}
    weights = _weight(kernels)
    longest = max(weights, default=0)
    rows = [_boundaries(after[None])]
    for position, edges in enumerate(draw_rows(kernels)):
        card = _card(position, kernels[position], writers, _bar(weights[position], longest))
        rows.append(
            f'<section id="kernel-{position}">{edges}'
            f"<div>{card}{_boundaries(after[position])}</div></section>"
        )
    return "\n".join(rows)


def _value(value: ValueRef) -> str:
    return f"<code>{_safe(value.name)}: {_safe(value.type)}</code>"


def _card(position: int, kernel: KernelReport, writers: Mapping[str, int], bar: str) -> str:
    def read(value: ValueRef) -> str:
        source = writers.get(value.name)
        return _value(value) + ("" if source is None else f" from {_link(source)}")

    details: dict[str, Sequence[str]] = {
        "also": [_safe(lesser_names(kernel))],
        "ops": [_safe(text.tally(kernel.ops))],
        "reads": [read(value) for value in kernel.inputs],
        "writes": [_value(value) for value in kernel.outputs],
        "from": [_safe(origin) for origin in kernel.origins],
        "order": [_safe(order_of(kernel))],
        "inside": [_safe(line).replace("  ", "&emsp;") for line in outline(kernel)],
    }
    listed = "".join(
        f"<dt>{key}</dt><dd>{'<br>'.join(x)}</dd>" for key, x in details.items() if any(x)
    )
    figures = "; ".join(filter(None, [speed(kernel), work(kernel)]))
    return (
        f'<details class="{"host" if kernel.on_host else "kernel"}"><summary>'
        f'<b>{position}</b> {_safe(title(kernel))}<span class="share">{bar}</span>'
        f'<small>{figures}</small><small class="origin">{_safe(text.places(kernel.origins))}'
        f"</small></summary><dl>{listed}</dl></details>"
    )


def _boundaries(boundaries: Iterable[Boundary]) -> str:
    return "".join(
        f'<p class="boundary" title="{_safe(text.abridged(boundary.origins))}">'
        f"{_value(boundary.value)} to {', '.join(map(_link, boundary.consumers)) or 'the caller'}: "
        f"{_safe(boundary.reason)}</p>"
        for boundary in boundaries
    )
