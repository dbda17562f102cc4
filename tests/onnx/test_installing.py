"""`install` and `tensorweld exec`, each in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorweld as tw
from tests.frontends.onnx.text import normal, parse

CLIENT = """
import importlib.metadata, importlib.util, multiprocessing, sys

def whose():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime")
    version = importlib.metadata.version("onnxruntime")
    import onnxruntime, tensorweld.onnx
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    assert onnxruntime is tensorweld.onnx and version == onnxruntime.__version__
    assert issubclass(InvalidArgument, tensorweld.InputError)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(whose), *sys.argv[1:])
    open("no such file")
"""


def python(folder, *arguments, path=()):
    path = os.pathsep.join(map(str, [Path(tw.__file__).parents[1], *path]))
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def test_exec_runs_a_script_and_its_workers_on_tensorweld(tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    done = python(tmp_path, "-m", "tensorweld", "exec", "client.py", "--help", "-m", "--", "x")
    assert done.stdout == "tensorweld.onnx.session --help -m -- x\n", done.stderr
    first, second, *_, last = done.stderr.splitlines()
    assert first.startswith("Traceback") and '"client.py", line' in second
    assert (done.returncode, last.split(":")[0]) == (1, "FileNotFoundError")


def test_installing_after_the_real_package_is_loaded_is_an_error():
    import onnxruntime

    with pytest.raises(tw.TensorweldError, match="already been imported"):
        tw.onnx.install()
    assert sys.modules["onnxruntime"] is onnxruntime


@pytest.mark.slow
def test_it_needs_no_real_package(tmp_path):
    (site := tmp_path / "site").mkdir()
    for entry in Path(onnx.__file__).parents[1].iterdir():
        if not entry.name.startswith("onnxruntime"):
            (site / entry.name).symlink_to(entry)
    (tmp_path / "client.py").write_text(
        "import sys, numpy, onnxruntime\n"
        "from onnxruntime.transformers.io_binding_helper import TypeHelper\n"
        "session = onnxruntime.InferenceSession('model.onnx')\n"
        "x = numpy.ones(3, TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type))\n"
        "sys.exit(int(session.run(None, {'x': x})[0].sum()))\n"
    )
    onnx.save(parse("(float[n] x) => (float[n] y) { y = Add(x, x) }"), tmp_path / "model.onnx")
    assert (
        "No module named 'onnxruntime'" in python(tmp_path, "-S", "client.py", path=[site]).stderr
    )
    done = python(tmp_path, "-S", "-m", "tensorweld", "exec", "-m", "client", path=[site])
    assert done.returncode == 6, done.stderr


@pytest.mark.slow
def test_the_real_packages_quantiser_calibrates_on_tensorweld(tmp_path):
    proto = parse("(float[n, 5] x) => (float[n, 7] y) { y = MatMul(x, w) }", w=normal(5, 7))
    onnx.save(proto, tmp_path / "model.onnx")
    (tmp_path / "client.py").write_text(
        "import sys, numpy, onnxruntime\n"
        "from onnxruntime.quantization import CalibrationDataReader, quantize_static\n"
        "class Reader(CalibrationDataReader):\n"
        "    feeds = iter([{'x': numpy.float32([[1, -2, 3, 0, 5]])}])\n"
        "    def get_next(self): return next(self.feeds, None)\n"
        "quantize_static('model.onnx', sys.argv[1], Reader())\n"
    )
    scales = []
    for name, *command in (["theirs.onnx"], ["ours.onnx", "-m", "tensorweld", "exec"]):
        done = python(tmp_path, *command, "client.py", name)
        assert done.returncode == 0, done.stderr
        weights = {x.name: x for x in onnx.load(tmp_path / name).graph.initializer}
        scales.append(onnx.numpy_helper.to_array(weights["y_scale"]))
    assert scales[1] == pytest.approx(scales[0])
