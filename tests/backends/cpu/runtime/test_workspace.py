import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensorweld.backends.cpu.runtime.workspace import Scratch, lay_out

SIZES = st.integers(-5, 3000) | st.integers(0, 1 << 26)
LINES = st.integers(0, 1 << 18).map(lambda n: 64 * n)
BAYS = st.lists(st.lists(SIZES, min_size=1, max_size=5), max_size=6)


@given(BAYS, st.lists(st.builds(Scratch, LINES, LINES, st.integers(1, 64)), max_size=4))
def test_only_the_buffers_of_one_bay_overlap(bays, grids):
    space = lay_out(100, bays, grids)
    sizes = [(bay, max(size, 0)) for bay, own in enumerate(bays) for size in own]
    spans = [(bay, at, at + size) for (bay, size), at in zip(sizes, space.places, strict=True)]
    spans.append(("frame", 0, 100))
    for x in grids:
        end = space.scratch + x.of_all_threads(space.pitch)
        spans.append(("scratch", space.scratch - x.shared_bytes, end))
    assert all(start % 64 == 0 and end <= space.nbytes for _, start, end in spans)
    for (a, start, end), (b, other_start, other_end) in itertools.combinations(spans, 2):
        assert a == b or end <= other_start or other_end <= start


@given(BAYS)
def test_sizes_lie_apart_only_for_threads_and_within_64_mb(bays):
    least = sum(max(0, *bay) for bay in bays)
    assert lay_out(0, bays, [Scratch(0, 0, 1)]).nbytes < least + (8 << 10)
    assert lay_out(0, bays, [Scratch(0, 0, 2)]).nbytes < least + (64 << 20) + (32 << 10)


def test_threads_get_a_place_for_each_size():
    assert len(set(lay_out(0, [[1 << 20, 3 << 18, 5000]], [Scratch(0, 64, 2)]).places)) == 3
