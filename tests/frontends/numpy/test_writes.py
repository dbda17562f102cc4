"""Writes to temporaries, and the views that must see them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, sample


def through_views(x):
    t = x * 2
    rows, column, flat, flipped = t[1:], t.T[2], t.reshape(-1), np.flip(t)
    rows += 1
    column *= 3
    flat[::4] = -1
    np.split(t, [2], axis=1)[0][...] -= x[:, :1]
    t.view(np.int32)[0, 0] = 0
    for row in t:
        row /= 2
    return t, rows, column, flat, flipped, np.broadcast_to(column, (2, len(column)))


def copies_stay_apart(x):
    t = x + 1
    copies = [t.copy(), t[[0, 1]], t.flatten(), t.astype(t.dtype), np.array(t), t[0, 0], +t]
    same = [np.asarray(t), t.astype(t.dtype, copy=False), np.ascontiguousarray(t)]
    t *= 5
    total = alias = t.sum()
    total += 1
    return copies, same, alias, total


def overlapping(x):
    t = x.copy()
    t[1:] += t[:-1]
    t[:, 1:] = t[:, :-1]
    t[[0, 2]] = t[[2, 0]]
    t[[1, 1], [3, 3]] += 1
    np.add.at(t, ([0, 0, 1], 2), x[0, :3])
    np.maximum.at(t, 2, 0.0)
    t.sort()
    return t


def with_out(x):
    t, counts = np.empty_like(x), np.zeros_like(x, dtype=np.int16)
    assert np.multiply(x, 3, out=t) is t
    np.divide(1, t, out=t, where=t > 1)
    np.max(x, axis=0, out=t[0])
    np.clip(t, -2, 2, out=t)
    t += x.astype(np.float64)
    t[t < 0] = 0.25
    counts[:] = x * 4
    np.copyto(counts, 7, where=x > 1)
    np.put_along_axis(counts, x.argmin(1)[:, None], -99, 1)
    return t, counts


def into_numpys_own_buffers(x):
    out, total, table = np.zeros(x.shape), np.zeros(x.shape[1]), np.eye(3)
    alias = total
    out[:] = x
    for row in x:
        total += row
    table[0, 1] = x[2, 2]
    np.fill_diagonal(table, x[0, :3])
    steps = np.ones(3)
    steps[1] = 2
    return out, alias * 2, table, x[int(steps[1])]


@pytest.mark.parametrize(
    "function", [through_views, copies_stay_apart, overlapping, with_out, into_numpys_own_buffers]
)
def test_writes_do_what_they_do_in_numpy(function):
    jitted = assert_matches_numpy(function, sample(3, 5))
    assert_matches_numpy(function, sample(4, 7), jitted=jitted)


def test_a_row_chosen_at_the_call_is_a_view_too():
    def bump(x, position):
        t = x.copy()
        row = t[position]
        row += 1
        t[:, position] = 0
        return t, row

    jitted = tw.jit(bump)
    for position in (0, 2, -1):
        assert_matches_numpy(bump, sample(3, 5), position, jitted=jitted)
    assert len(jitted.compilations) == 1


def write_to_reshape(x):
    t = x.T * 2
    t.reshape(-1)[0] = 1
    return t


def write_behind_reshape(x):
    t = x.T * 2
    flat = t.ravel()
    t[0] = 1
    return flat


@pytest.mark.parametrize("function", [write_to_reshape, write_behind_reshape])
def test_a_write_whose_effect_depends_on_strides_is_refused(function):
    with pytest.raises(tw.UnsupportedError, match=r"x\.copy\(\)\.reshape"):
        tw.jit(function, whole=True)(sample(3, 5))


@st.composite
def keys(draw, shape):
    """Slices, integers and index arrays in any mixture."""
    grid = draw(hnp.array_shapes(max_dims=2, max_side=3))
    items = []
    for size in shape:
        positions = st.integers(-size, size - 1)
        choices = st.slices(size) | positions | hnp.arrays(int, grid, elements=positions)
        items += [draw(choices), *draw(st.sampled_from([[], [], [], [None]]))]
    return (*items[: draw(st.integers(0, len(items)))], *draw(st.sampled_from([[], [...]])))


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data(), hnp.array_shapes(max_dims=4, max_side=11))
def test_any_key_reads_and_writes_as_in_numpy(data, shape):
    chosen = [data.draw(keys(shape)) for _ in range(3)]

    def read_and_write(x):
        t = x.copy()
        parts = [t[key] for key in chosen]
        for key in chosen:
            t[key] = t[key] * 2 + 1
        return parts, t

    assert_matches_numpy(read_and_write, sample(*shape), exact=True)
