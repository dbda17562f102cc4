"""Overlap is found exactly. The oracle marks the elements of each view."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorweld.frontends.overlap import Overlap, groups_among, region_of


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.tuples(st.slices(5), st.slices(7), st.booleans()), min_size=2, max_size=4))
def test_views_are_grouped_only_if_one_shares_an_element_with_a_written_one(cuts):
    numbers = np.arange(35).reshape(5, 7)
    arrays = [numbers[rows, columns] for rows, columns, _ in cuts]
    written = {n for n, cut in enumerate(cuts) if cut[2]}
    pairs = [(a, b) for a in written for b in range(len(cuts)) if a != b]
    sharing = [(a, b) for a, b in pairs if np.isin(arrays[a], arrays[b]).any()]
    groups = groups_among(arrays, written)
    assert bool(groups) == bool(sharing)
    assert all(any({*pair} <= {*group.members} for group in groups) for pair in sharing)
    for members, overlap in groups:
        is_identical = all(np.array_equal(arrays[members[0]], arrays[n]) for n in members)
        assert overlap is (Overlap.IDENTICAL if is_identical else Overlap.WHOLE_ELEMENTS)
    assert not any(region_of(x).pattern.may_repeat for x in arrays)


def test_many_interleaved_columns_are_apart():
    columns = list(np.zeros((3, 17)).T)
    assert groups_among(columns, range(17)) == []
    assert groups_among([*columns, columns[4]], range(17)) == [((4, 17), Overlap.IDENTICAL)]


def test_memory_that_numpy_does_not_own_is_compared_by_address():
    memory = bytearray(24)
    arrays = [np.frombuffer(memory, np.int32, 3, offset) for offset in (0, 8, 12)]
    assert groups_among(arrays[::2], {0}) == []
    assert groups_among(arrays[:2], {0}) == [((0, 1), Overlap.WHOLE_ELEMENTS)]
