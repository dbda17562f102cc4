from hypothesis import given
from hypothesis import strategies as st

from tensorweld.ir.size import evaluate, maximum, minimum, symbol
from tensorweld.plan.sizes import evaluator_of

NAMES = "n", "); raise SystemExit #", "min"
LEAVES = st.integers(0, 9) | st.sampled_from([symbol(name) for name in NAMES])
FORMS = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // maximum(b, 0) if not isinstance(b, int) else a // max(b, 1),
    minimum,
)
SIZES = st.recursive(
    LEAVES, lambda x: st.builds(lambda f, a, b: f(a, b), st.sampled_from(FORMS), x, x), max_leaves=8
)


@given(SIZES, SIZES, st.tuples(*[st.integers(0, 40)] * 3))
def test_an_evaluator_gives_what_each_size_does(first, second, values):
    wanted = [evaluate(size, dict(zip(NAMES, values, strict=True))) for size in (first, second)]
    assert evaluator_of((first, [second, ()]), NAMES)(*values) == [wanted[0], [wanted[1], []]]
