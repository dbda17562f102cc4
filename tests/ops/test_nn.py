import numpy as np
import pytest
from scipy import special

from tensorweld.errors import ModelError
from tensorweld.ops import nn
from tensorweld.ops.regions import FusionPolicy, lowering_blocks, region, unfuse
from tests.ops.block_cases import CASES, arguments
from tests.ops.composing import evaluate, graph_of, normal


@pytest.mark.parametrize("policy", FusionPolicy)
@pytest.mark.parametrize("name", CASES)
def test_a_block_matches_its_formula(name, policy):
    function, oracle, _ = CASES[name]
    arrays = arguments(name)
    with lowering_blocks(policy):
        found = evaluate(function, *arrays)
    np.testing.assert_allclose(found, oracle(*arrays), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_direct_gives_one_region_that_unfuses_to_the_same_primitives(name):
    function, arrays = CASES[name][0], arguments(name)
    with lowering_blocks(FusionPolicy.DIRECT):
        direct = graph_of(function, *arrays)
    assert [node.op for node in direct.nodes].count(region) == 1
    assert str(unfuse(direct)) == str(graph_of(function, *arrays))


def test_every_block_has_a_case():
    blocks = {name for name in nn.__all__ if hasattr(getattr(nn, name), "__wrapped__")}
    assert blocks == {name.partition("/")[0] for name in CASES}


def test_half_precision_statistics_do_not_overflow():
    x = (normal(3, 257) * 1000).astype(np.float16)
    wide = x.astype(np.float64)
    found = evaluate(nn.rms_norm, x)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, wide / np.sqrt((wide**2).mean(-1, keepdims=True)), rtol=1e-3)


def test_a_fully_masked_row_is_nan_or_zero_as_asked():
    x = np.array([[-np.inf] * 3, [0, -np.inf, 1]])
    plain, zeroed = evaluate(lambda x: [nn.softmax(x), nn.softmax(x, zero_masked_rows=True)], x)
    np.testing.assert_allclose(plain, [[np.nan] * 3, special.softmax(x[1])])
    np.testing.assert_allclose(zeroed, [[0] * 3, special.softmax(x[1])])


def test_mul_add_rounds_once():
    x = np.float32([1 + 2**-12])
    assert evaluate(lambda x: nn.mul_add(x, x, -(1 + 2**-11)), x, native=True) == 2**-24


def test_heads_that_cannot_be_shared_are_refused():
    with pytest.raises(ModelError, match="5 query heads cannot share 2"):
        graph_of(nn.attention, normal(5, 3, 4), normal(2, 3, 4), normal(2, 3, 4))
