import random

import numpy as np
import pytest
import torch

import tensorweld as tw
from tests.fusion.test_in_place import check_random_writes


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_give_the_pure_graphs_values(seed, place):
    check_random_writes(random.Random(seed), 5, device="cuda")


def test_a_jitted_function_writes_to_tensors_and_arrays(place):
    def exchange(a, b):
        a[1:] += b[:-1]
        b *= 2

    jitted, wanted = tw.jit(exchange, device="cuda"), np.arange(35, dtype=np.float32).reshape(5, 7)
    tensor, swapped = torch.tensor(wanted, device=place), wanted.astype(">f4")
    for first, second in [(0, 1), (2, 2), (4, 1)]:
        exchange(wanted[:, first], wanted[:, second])
        for x in (tensor, swapped):
            jitted(x[:, first], x[:, second])
    np.testing.assert_array_equal(tensor.cpu(), wanted)
    np.testing.assert_array_equal(swapped, wanted)
    with pytest.raises(tw.UnsupportedError, match="in part, on a device"):
        tw.jit(exchange, device="cuda", whole=True)(tensor[0, 1:], tensor[0, :-1])
