from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tensorweld.cli.feeds import made_up, parse_shapes, read_arrays, write_arrays


def declared(name, dtype, *shape):
    return SimpleNamespace(name=name, dtype=np.dtype(dtype), shape=shape)


def test_shapes_may_be_scalars_and_names_may_hold_any_text():
    texts = ["a=1x128", "b=2,0", "c=", "d=e:0=3"]
    assert parse_shapes(texts) == {"a": (1, 128), "b": (2, 0), "c": (), "d=e:0": (3,)}


def test_a_decoders_inputs_get_sizes_that_agree():
    inputs = [
        declared("ids", "int32", "batch", "new"),
        declared("attention_mask", "int64", "batch", "past + new"),
        declared("key", "float16", "batch", 3, "past", 5),
        declared("scale", "float64"),
    ]
    feeds = made_up(inputs, {"key": (2, 3, 7, 5)})
    assert [x.shape for x in feeds.values()] == [(2, 16), (2, 23), (2, 3, 7, 5), ()]
    assert [x.dtype for x in feeds.values()] == [value.dtype for value in inputs]
    assert feeds["attention_mask"].all()


def test_bfloat16_is_written_as_the_same_numbers(tmp_path):
    write_arrays(tmp_path / "out", {"a/b": np.array([1.5, -3e38], ml_dtypes.bfloat16)})
    np.testing.assert_allclose(read_arrays(tmp_path / "out")["a/b"], [1.5, -3e38], rtol=4e-3)
