"""ONNX's own operator tests: nearly all pass, the others are refused, and none is wrong."""

from collections import Counter

import pytest

from tests.frontends.onnx import conformance, operator_table


@pytest.mark.slow
def test_the_operator_tests_of_the_onnx_package():
    outcomes, wrong = Counter(), {}
    for case in conformance.cases():
        try:
            outcomes[conformance.outcome(case)] += 1
        except Exception as error:
            wrong[case.name] = repr(error)[:400]
    assert wrong == {}
    passed = outcomes["native"] + outcomes["host"]
    assert passed >= 0.9 * outcomes.total() > 1000
    assert outcomes["host"] <= 0.1 * passed


def test_the_operator_table_is_current():
    advice = f"run python -m {operator_table.__name__}"
    assert operator_table.PAGE.read_text() == operator_table.page(), advice
