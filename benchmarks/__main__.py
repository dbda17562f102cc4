"""Time tensorweld beside its peers, and print the tables as Markdown."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks import groups, machine, table
from benchmarks.harness import Harness, hold_to
from benchmarks.workload import OURS, Row


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help=f"a group ({', '.join(groups.NAMES)}), or part of GROUP/ROW")
    add("--list", action="store_true", help="name the rows and their engines, and stop")
    add("--engines", nargs="+", metavar="NAME", help="run only these beside tensorweld")
    add("--skip", nargs="+", default=[], metavar="NAME", help="leave these engines out")
    add("--rounds", type=positive, default=7, help="turns for each engine (%(default)s)")
    add("--seconds", type=float, default=0.1, help="the length of a turn (%(default)s)")
    add("--threads", type=positive, default=2, help="for every engine (%(default)s)")
    add("--targets", action="store_true", help="show the ratio that each row aims for")
    add("--json", type=Path, metavar="FILE", help="keep every sample, for benchmarks.chart")
    return parser


def rows_matching(filters: Sequence[str]) -> dict[str, list[Row]]:
    def wanted(group: str, row: Row) -> bool:
        path = f"{group}/{row.name}".lower()
        return not filters or any(
            word == group if word in groups.NAMES else word.lower() in path for word in filters
        )

    rows = {name: [r for r in groups.load(name).rows if wanted(name, r)] for name in groups.NAMES}
    return {name: found for name, found in rows.items() if found}


def engines_for(row: Row, options: argparse.Namespace) -> list[str]:
    def among(engine: str, names: Sequence[str]) -> bool:
        return any(name.lower() in engine.lower() for name in names)

    return [
        engine
        for engine in row.engines
        if engine == OURS
        or (among(engine, options.engines or [engine]) and not among(engine, options.skip))
    ]


def main() -> int:
    options = parser().parse_args()
    selected = rows_matching(options.filters)
    if not selected:
        sys.exit(f"No row matches {' or '.join(options.filters)}. --list names them all.")
    if options.list:
        for name, rows in selected.items():
            for row in rows:
                print(f"{name}/{row.name}: {', '.join(engines_for(row, options))}")
        return 0

    hold_to(options.threads)
    host = machine.measure(options.threads)
    print(table.describe(host), end="\n\n", flush=True)
    record, failed = {"machine": asdict(host), "groups": {}}, False
    for name, rows in selected.items():
        results = []
        with closing(Harness(name, options.rounds, options.seconds)) as harness:
            for row in rows:
                start = time.perf_counter()
                results.append(result := harness.measure(row, engines_for(row, options)))
                failed |= OURS in result.faults or not result.samples
                outcome = f"speed-up {result.speed_up:.2f}" if result.speed_up else "no ratio"
                took = time.perf_counter() - start
                print(f"{name}/{row.name}: {outcome} ({took:.0f} s)", file=sys.stderr)
                # Written after every row, so that a run cut short keeps what it has.
                record["groups"][name] = [asdict(result) for result in results]
                if options.json:
                    options.json.write_text(json.dumps(record, indent=1))
        print(table.table(groups.load(name), results, host, options.targets), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
