import numpy as np
import pytest

from tensorweld.errors import ModelError
from tensorweld.ops.einsum import einsum, tensordot
from tests.ops.composing import evaluate, graph_of, normal


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 5), (5, 7)]),
        ("kj,ja", [(3, 5), (5, 7)]),
        ("i,i", [(5,), (5,)]),
        ("i,j->ji", [(3,), (5,)]),
        ("ii", [(5, 5)]),
        ("iji->ji", [(5, 3, 5)]),
        ("...ii->...i", [(2, 5, 5)]),
        ("ijk->", [(2, 3, 5)]),
        (",i->i", [(), (3,)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("bsd,dhe->bhse", [(2, 3, 5), (5, 7, 4)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 5), (4, 5, 7)]),
        ("i...,i...", [(3, 5), (3, 2, 1)]),
        ("ij,jk->ik", [(3, 1), (5, 7)]),
        ("ij,ij->ij", [(3, 1), (1, 7)]),
        ("ij,jk->ik", [(3, 0), (0, 7)]),
        ("ab,cd,bc,d->a", [(2, 3), (5, 7), (3, 5), (7,)]),
        ("bi,bi,bi->b", [(3, 5)] * 3),
        ("abc, cbd -> da", [(2, 3, 5), (5, 3, 7)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    for operands in (arrays, [np.asarray(x > 0.5) for x in arrays]):
        found = evaluate(lambda *xs: einsum(equation, *xs), *operands)
        np.testing.assert_allclose(found, np.einsum(equation, *operands), strict=True)


def test_the_cheapest_product_comes_first():
    graph = graph_of(lambda *xs: einsum("ij,jk,k", *xs), normal(30, 50), normal(50, 70), normal(70))
    assert max(node.output.size for node in graph.nodes) <= 70


@pytest.mark.parametrize(
    "equation", ["ij", "ij,jk->z", "i,jk", "ij,jk->ii", "ij,kj", "ii,jk", "i1,jk"]
)
def test_a_bad_equation_is_quoted(equation):
    with pytest.raises(ModelError, match=equation):
        graph_of(lambda *xs: einsum(equation, *xs), normal(3, 5), normal(5, 7))


@pytest.mark.parametrize("axes", [0, 1, (1, 1), ([2, 1], [0, 1]), ([-1], [0])])
def test_tensordot_matches_numpy(axes):
    a, b = normal(2, 3, 5), normal(5, 3, 7)
    found = evaluate(lambda a, b: tensordot(a, b, axes), a, b)
    np.testing.assert_allclose(found, np.tensordot(a, b, axes), strict=True)
