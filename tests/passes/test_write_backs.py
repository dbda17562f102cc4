import numpy as np
import pytest

import tensorweld as tw


def row_of_a_slice(a, i, v):
    a[i, 1:-1] = v[:58, None]


def column_of_a_plane(a, i, v):
    a[2][:, i] = v[:60]


def through_a_transpose(a, i, v):
    a[1:].T[i, ::-2, 3] += v[:30]


def repeated_rows(a, i, v):
    np.add.at(a[:, 5:50:3, 0], (np.array([0, 3, 3]) + i,), v[:15])


@pytest.mark.parametrize(
    "write", [row_of_a_slice, column_of_a_plane, through_a_transpose, repeated_rows]
)
def test_an_indexed_write_through_views_costs_its_part(write):
    found, v = np.arange(301 * 60 * 31.0).reshape(301, 60, 31), np.linspace(1, 2, 99)
    wanted, jitted = found.copy(), tw.jit(write)
    for i in (7, -4):
        jitted(found, i, v), write(wanted, i, v)
    np.testing.assert_array_equal(found, wanted)
    moved = sum(kernel.bytes_moved for kernel in jitted.report(found, 7, v).kernels)
    assert moved < (found.nbytes / 50 if write is row_of_a_slice else 4000)


def test_an_index_is_still_held_to_its_view():
    def write(a, i):
        a[2:-1][i] = 1

    found, jitted = np.zeros(9001), tw.jit(write)
    jitted(found, -1)
    with pytest.raises(IndexError, match="8998"):
        jitted(found, 8998)
    assert np.flatnonzero(found).tolist() == [8999]
