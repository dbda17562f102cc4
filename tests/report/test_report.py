import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.errors import InputError
from tensorweld.report import Boundary, FusionReport, KernelReport, ValueRef, Verification
from tensorweld.report.drawing import strands_by_row

HOSTILE = '"><script src=x></script>\x1b[2J\n'


def value(name):
    return ValueRef(str(name), "float32[3, 5]")


def kernel(reads, writes, **changes):
    inputs, outputs = tuple(map(value, reads)), (value(writes),)
    plain = KernelReport(
        ("softmax",),
        ("a.py:3",),
        ("exp", "sum"),
        4000,
        2000,
        False,
        inputs,
        outputs,
        None,
        str.upper,
    )
    return replace(plain, **changes)


def report(text="it is read twice", seconds=None):
    kernels = (
        kernel("x", "a", seconds=seconds, patterns=(text,), origins=(text,)),
        kernel("a", text, on_host=True, seconds=seconds),
        kernel(["a", text], "c", patterns=(), ops=(text,), seconds=seconds),
    )
    boundary = Boundary(value("a"), text, (text,), 0, (1, 2))
    return FusionReport(kernels, (boundary,), 9, 1_500_000, {text: 3}, (text,))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.ids, self.text = [], [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key in ("href", "src")]
        self.ids += ["#" + value for key, value in attrs if key == "id"]

    def handle_data(self, data):
        self.text += data


def test_text_gives_totals_kernels_and_reasons():
    text = str(report())
    assert text.startswith("9 operations in 3 kernels (1 run by Python), 1.5 MB of memory traffic")
    assert "kernel 1: softmax (run by Python)" in text
    assert "a: float32[3, 5] (kernel 0 -> 1, 2): it is read twice" in text
    assert "GB/s" not in text


def test_a_kernel_leads_with_the_names_that_imply_the_rest():
    names = ("mine", "attention", "softmax", "elementwise_chain")
    lines = str(kernel("x", "y", patterns=names)).splitlines()
    assert lines[:2] == ["mine, attention", "  also   softmax, elementwise_chain"]


def test_a_profile_shows_time_and_rates_in_every_form():
    timed = report(seconds=2e-6)
    for text in (str(timed), Page(timed.to_html()).text):
        assert "2 us, 2.0 GFLOP/s, 1.0 GB/s" in text
    document = json.loads(timed.to_json())
    assert document["seconds"] == pytest.approx(6e-6)
    assert document["kernels"][0]["gflops_per_second"] == pytest.approx(2)
    assert document["boundaries"][0]["value"] == {"name": "a", "type": "float32[3, 5]"}


def test_users_text_stays_text_and_the_page_links_only_to_itself():
    hostile = report(HOSTILE)
    assert "\x1b" not in str(hostile)
    assert json.loads(hostile.to_json())["notes"] == [HOSTILE]
    page = Page(hostile.to_html())
    assert page.tags == Page(report().to_html()).tags
    assert "<script src=x>" in page.text
    assert page.links
    assert set(page.links) <= set(page.ids)


def test_edges_that_overlap_get_different_lanes_which_are_then_reused():
    reads = [["x"], [0], [1], [0, 2], [1, 3], [4], [4, 5]]
    chain = FusionReport(tuple(kernel(r, n) for n, r in enumerate(reads)), (), 7, 0)
    strands = {(x.first, x.last): x.lane for row in strands_by_row(chain.kernels) for x in row}
    assert strands == {(0, 3): 1, (1, 4): 2, (4, 6): 1, **{(n, n + 1): 0 for n in range(6)}}


@pytest.mark.parametrize("count", [0, 2])
def test_no_kernels_and_no_time_are_shown_without_dividing_by_zero(count):
    idle = FusionReport((kernel("x", "y", seconds=0.0, bytes_moved=0),) * count, (), 0, 0)
    for text in (str(idle), idle.to_html()):
        assert f"in {count} kernels" in text


def test_source_takes_three_forms():
    assert [kernel("x", "y").source(), kernel("x", "y").source("asm")] == ["LOOPS", "ASM"]
    with pytest.raises(InputError, match="'llvm'"):
        kernel("x", "y").source("c")


def test_a_verification_is_true_if_it_agreed():
    assert Verification(True, 0.0, None, "agrees")
    assert not Verification(False, 1.0, kernel("x", "y"), "differs")


def test_the_text_names_files_from_the_working_directory(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    report = tw.jit(lambda x: x * 2 + 1).report(np.ones(3))
    assert "from   test_report.py:" in str(report)
    assert report.kernels[0].origins[0].startswith(__file__)
