import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensorweld.ir.node import placeholder
from tensorweld.plan.arena import plan_arena


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_buffers_that_are_alive_together_never_share_a_bay(buffers):
    lives = {placeholder("", "uint8", [n]): range(at, at + more + 1) for n, at, more in buffers}
    uses = [[x for x, life in lives.items() if n in (life[0], life[-1])] for n in range(14)]
    arena = plan_arena(uses, int)
    for x, y in itertools.combinations(lives, 2):
        assert arena.bay_of[x] != arena.bay_of[y] or set(lives[x]).isdisjoint(lives[y])
    assert all(x.nbytes in arena.bays[arena.bay_of[x]] for x in lives)
    assert len(arena.bays) == max(sum(n in life for life in lives.values()) for n in range(14))
