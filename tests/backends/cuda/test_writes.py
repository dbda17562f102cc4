import random

import pytest

from tests.fusion.test_in_place import check_random_writes


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_give_the_pure_graphs_values(seed, place):
    check_random_writes(random.Random(seed), 5, device="cuda")
