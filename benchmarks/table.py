"""Results as Markdown."""

import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks.harness import Result
from benchmarks.machine import Machine
from benchmarks.workload import OURS, Group

TIMES = "\N{MULTIPLICATION SIGN}"


def describe(machine: Machine) -> str:
    return (
        f"{machine.cpu}, {machine.threads} threads. Measured peaks: "
        f"{machine.flops_per_second / 1e9:.0f} GFLOP/s in a loop of FMAs, "
        f"{machine.bytes_per_second / 1e9:.0f} GB/s in a large copy. "
        "Data that stays in cache can pass 100% of that bandwidth."
    )


def table(group: Group, results: Sequence[Result], machine: Machine, targets: bool = False) -> str:
    engines = list(dict.fromkeys(e for r in results for e in (*r.samples, *r.faults)))
    ratio = "Ours over peer's" if group.as_cost else "Speed-up over best peer"
    lines = [["Workload", *engines, ratio, "Target", "Share of peak"]]
    for result in results:
        lines.append(
            [
                f"{result.name}, {result.unit}",
                *(_value(result, engine) for engine in engines),
                *_verdict(result.speed_up, result.target, group.as_cost),
                _share(result, machine),
            ]
        )
    speed_ups = [result.speed_up for result in results if result.in_mean]
    if group.target and len(speed_ups) > 1 and all(speed_ups):
        mean = _verdict(statistics.geometric_mean(speed_ups), group.target, group.as_cost)
        left_out = [result.name for result in results if not result.in_mean]
        label = f"Geometric mean of the first {len(speed_ups)}" if left_out else "Geometric mean"
        lines.append([f"**{label}**", *[""] * len(engines), *mean, ""])
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    columns = [column for column in columns if targets or column[0] != "Target"]
    lines = [list(line) for line in zip(*columns, strict=True)]
    lines.insert(1, ["---", *["--:"] * (len(columns) - 1)])
    faults = [f"- {r.name}, {engine}: {why}" for r in results for engine, why in r.faults.items()]
    rows = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([f"### {group.title}", "", *rows, "", *faults]).rstrip() + "\n"


def _figure(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _value(result: Result, engine: str) -> str:
    if engine not in result.samples:
        return "failed" if engine in result.faults else ""
    figure = _figure(statistics.median(result.samples[engine]))
    return f"{figure} (differs)" if engine in result.faults else figure


def _verdict(speed_up: float | None, target: float | None, as_cost: bool) -> list[str]:
    if speed_up is None:
        return ["", ""]
    ratio = 1 / speed_up if as_cost else speed_up
    if target is None:
        return [f"{ratio:.2f}{TIMES}", ""]
    met = ratio <= target if as_cost else ratio >= target
    bound = f"{'≤' if as_cost else '≥'} {_figure(target)}"
    return [f"{ratio:.2f}{TIMES}", bound if met else f"{bound}, missed"]


def _share(result: Result, machine: Machine) -> str:
    """Our share of whichever peak bounds the row."""
    if result.flops is None:
        return ""
    floor, peak = max(
        (result.flops / machine.flops_per_second, "FMA"),
        (result.bytes_moved / machine.bytes_per_second, "bandwidth"),
    )
    return f"{floor * 1e3 / statistics.median(result.samples[OURS]):.0%} {peak}"
