import math
import os
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, groups
from benchmarks.harness import Harness, Result, best_peer, relative_error
from benchmarks.machine import Machine
from benchmarks.table import TIMES, table
from benchmarks.worker import Worker
from benchmarks.workload import OURS, Group, Reading, Row


def reads(*values, output=1.0):
    def prepare():
        readings = iter(values)
        return lambda: Reading(next(readings), np.float32([output]))

    return prepare


GROUP = Group(
    "Made up",
    [
        Row(
            "right",
            {
                "slow": reads(9, 9, 9),
                "fast": reads(4, 6, 8),
                "shown": reads(1),
                OURS: reads(2, 2, 2),
            },
            context=["shown"],
        ),
        Row("wrong", {"slow": reads(9, 9, 9), OURS: reads(1, 1, 1, output=1.01)}),
        Row("crash", {"slow": lambda: os._exit(1), "fast": reads(3, 3, 3), OURS: reads(1, 1, 1)}),
        Row("timed", {"slow": lambda: lambda: np.ones(3), OURS: lambda: lambda: np.ones(3)}),
    ],
)


def serve_the_made_up_group():
    groups.load = lambda name: GROUP


@pytest.mark.slow
def test_the_harness_checks_results_takes_turns_and_survives_a_crash():
    with closing(Harness("made up", rounds=3, seconds=0.001)) as harness:
        for engine in GROUP.rows[0].engines:
            harness._workers[engine].ask(serve_the_made_up_group)
        right, wrong, timed, crash = (
            harness.measure(GROUP.row(name), list(GROUP.row(name).engines))
            for name in ("right", "wrong", "timed", "crash")
        )
    assert (right.speed_up, right.peer, right.samples["shown"]) == (3, "fast", [1])
    assert (wrong.speed_up, wrong.faults) == (None, {OURS: "differs from slow by 1.0e-02"})
    assert [len(samples) for samples in timed.samples.values()] == [3, 3]
    assert (crash.speed_up, list(crash.faults)) == (3, ["slow"])


def test_an_engine_is_stopped_between_its_turns():
    with closing(Worker()) as worker:
        status = Path(f"/proc/{worker.ask(os.getpid)}/status")
        deadline = time.monotonic() + 30
        while "(stopped)" not in status.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert worker.ask(abs, -2) == 2


def test_the_ratio_is_a_median_of_rounds_and_not_a_ratio_of_medians():
    assert best_peer([1, 2, 10], {"a": [3, 20, 11], "b": [9, 9, 99]}) == (3, "a")


@pytest.mark.parametrize(
    ("outputs", "error"),
    [([[1, -3]], 0.25), ([[1, np.nan]], math.inf), ([[[1, -4]]], math.inf), ([], math.inf)],
)
def test_a_nan_or_another_shape_never_passes_the_check(outputs, error):
    assert relative_error([*map(np.float32, outputs)], [np.float32([1, -4])]) == error


def result(name, speed_up, **fields):
    samples = {"peer": [2 * speed_up], OURS: [2]}
    return Result(name, "ms", 1.0, True, samples, peer="peer", speed_up=speed_up, **fields)


def test_the_table_shows_misses_the_mean_and_the_share_of_the_binding_peak():
    results = [result("a", 8, flops=1e6, bytes_moved=1e3), result("b", 0.5)]
    group, machine = Group("T", [], target=1.5), Machine("cpu", 2, 1e9, 1e9)
    assert "| b, ms | 1 | 2 | 0.50x |  |" in table(group, results, machine).replace(TIMES, "x")
    text = table(group, results, machine, targets=True)
    assert text.replace(TIMES, "x").splitlines()[4:] == [
        "| a, ms | 16 | 2 | 8.00x | ≥ 1 | 50% FMA |",
        "| b, ms | 1 | 2 | 0.50x | ≥ 1, missed |  |",
        "| **Geometric mean** |  |  | 2.00x | ≥ 1.5 |  |",
    ]


def test_the_chart_draws_a_loss_as_long_as_the_same_gain():
    run = {"groups": {"arrays": [vars(result("x < y", 2)), vars(result("b", 0.5))]}}
    svg = ElementTree.fromstring("".join(chart.draw(chart.speed_ups([run]))))
    gain, loss = svg.findall("{*}rect[@class]")
    assert gain.get("width") == loss.get("width")
    assert (gain.get("class"), loss.get("class")) == ("faster", "slower")
    assert "x < y" in svg.itertext()


@pytest.mark.parametrize("name", groups.NAMES)
def test_every_row_has_a_name_of_its_own_and_a_peer(name):
    rows = groups.load(name).rows
    assert len({row.name for row in rows}) == len(rows)
    assert all(set(row.engines) - set(row.context) > {OURS} for row in rows)
