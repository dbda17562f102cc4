import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld import cli
from tensorweld.cli import session
from tensorweld.report import Verification
from tests.cli.helpers import TABLE, WEIGHTS, write_model


@pytest.fixture
def tensorweld(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds model.onnx. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tensorweld", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        status = stop.value.code
        return (1, out, err + status) if isinstance(status, str) else (status, out, err)

    return run


def test_run_reads_and_writes_npz_files(tensorweld):
    ids, mask = np.array([[2, 0, 1], [1, 1, 2]]), np.array([[1, 1, 0], [1, 0, 0]])
    np.savez("in.npz", ids=ids, mask=mask)
    assert tensorweld("run model.onnx --inputs in.npz -o out") == (
        0,
        "file: float32[2, 3, 7]\n",
        "",
    )
    expected = np.tanh(TABLE[ids] @ WEIGHTS) * mask[..., None]
    np.testing.assert_allclose(np.load("out")["file"], expected, atol=1e-6)


def test_made_up_inputs_follow_the_shape_given_and_are_valid(tensorweld):
    status, _, err = tensorweld("run model.onnx --shape ids=3x11 -o out.npz")
    assert (status, "mask: int64[3, 11]" in err) == (0, True)
    expected = np.broadcast_to(np.tanh(TABLE[0] @ WEIGHTS), (3, 11, 7))
    np.testing.assert_allclose(np.load("out.npz")["file"], expected, atol=1e-6)


def test_explain_gives_json_and_a_page_at_the_shapes_given(tensorweld):
    status, out, _ = tensorweld("explain model.onnx --shape ids=3x11 --json --html page.html")
    assert (status, json.loads(out)["sizes"]) == (0, {"batch": 3, "length": 11})
    assert "<svg" in Path("page.html").read_text()


def test_explain_shows_assembly_and_times(tensorweld):
    status, out, _ = tensorweld("explain model.onnx --asm --profile")
    assert status == 0
    assert all(text in out for text in ("# kernel 0", "\tret", "GB/s"))


def test_without_fusion_there_are_more_kernels(tensorweld):
    fused, unfused = (
        json.loads(tensorweld(f"explain model.onnx --json {flag}")[1])["kernels"]
        for flag in ("", "--no-fuse")
    )
    assert len(fused) < len(unfused)


def test_the_status_of_verify_tells_whether_the_kernels_agree(tensorweld, monkeypatch):
    assert tensorweld("verify model.onnx")[0] == 0
    monkeypatch.setattr(tw.Model, "verify", lambda *_: Verification(False, 1, None, "differs"))
    assert tensorweld("verify model.onnx")[:2] == (1, "differs\n")


def test_bench_makes_at_least_three_calls(tensorweld):
    status, out, _ = tensorweld("bench model.onnx --seconds 0 --threads 1")
    assert (status, out.endswith("in 3 calls\n")) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx", "absent.onnx"),
        ("wrong.npz", "ONNX"),
        ("model.onnx --shape idz=1x2", "'idz'"),
        ("model.onnx --shape ids=1x-2", "input_ids=1x128"),
        ("model.onnx --shape ids=1x2 --shape ids=1x3", "twice"),
        ("model.onnx --shape ids=5", "(5,)"),
        ("model.onnx --shape ids=1x2 --shape mask=1x3", "length"),
        ("model.onnx --shape ids=4000000000x4000000000", "too large"),
        ("model.onnx --inputs absent.npz", "absent.npz"),
        ("model.onnx --inputs model.onnx", "not an .npz"),
        ("model.onnx --inputs pickled.npz", "not an .npz"),
        ("model.onnx --inputs wrong.npz", "out of range"),
        ("model.onnx --inputs wrong.npz --shape ids=1x1", "not both"),
        ("model.onnx -o absent/out.npz", "out.npz"),
        ("model.onnx --device tpu", "'tpu'"),
    ],
)
def test_a_failure_is_a_short_message_that_names_the_cause(tensorweld, arguments, cause):
    np.savez("wrong.npz", ids=[[3]], mask=[[1]])
    np.savez("pickled.npz", ids=np.array([None]))
    status, out, err = tensorweld(f"run {arguments}")
    assert (status, out) == (1, "")
    assert cause in err
    assert len(err) < 500


@pytest.mark.parametrize("command", ["run", "explain --asm", "verify", "run --shape x=1"])
def test_names_from_the_file_stay_text(tensorweld, command):
    name = "[bold]\x1b[2J"
    model = onnx.load("model.onnx")
    for node in model.graph.node:
        node.name = name + node.op_type
    model.graph.input[0].name = model.graph.node[0].input[1] = f"{name}in"
    model.graph.output[0].name = model.graph.node[-1].output[0] = f"{name}out"
    onnx.save(model, "model.onnx")
    shown = "".join(tensorweld(f"{command} model.onnx")[1:])
    assert "\x1b" not in shown
    assert r"[bold]\x1b[2J" in shown


def test_a_long_compilation_shows_a_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(session, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with session.progress_bar() as progress:
        progress(1, 4)
    assert "25%" in capsys.readouterr().err


def test_help_loads_neither_numpy_nor_the_compiler():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tensorweld", "run", "--help"],
        cwd=Path(tw.__file__).parents[1],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--shape" in done.stdout
    assert "numpy" not in done.stderr


def test_compile_saves_a_file_that_the_other_commands_take(tensorweld):
    assert tensorweld("compile model.onnx")[1].startswith("Saved model.tw")
    assert tensorweld("run model.tw --shape ids=1x2 -o out.npz")[0] == 0
    expected = np.broadcast_to(np.tanh(TABLE[0] @ WEIGHTS), (1, 2, 7))
    np.testing.assert_allclose(np.load("out.npz")["file"], expected, atol=1e-6)


def test_cache_shows_and_clears_the_entries(tensorweld, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    tensorweld("run model.onnx")
    assert "plans    1 entries" in tensorweld("cache")[1]
    assert "plans    0 entries" in tensorweld("cache --clear")[1]
    assert not list(tmp_path.glob("cache/*/*"))


@pytest.mark.parametrize(
    "line",
    [
        "compile model.onnx -o model.onnx",
        "compile model.onnx -o data",
        "compile model.tw",
        "run model.onnx -o ./soft",
        "run model.onnx -o hard",
        "run model.onnx --inputs in.npz -o in.npz",
        "explain model.onnx --html data",
        "explain soft --html model.onnx",
    ],
)
def test_an_output_that_would_destroy_a_source_is_refused(tensorweld, line):
    split = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "model.onnx", **split)
    tw.compile(onnx.load("model.onnx")).save("model.tw")
    np.savez("in.npz", ids=[[1]], mask=[[1]])
    Path("soft").symlink_to("model.onnx")
    if "soft" in line and not Path("soft").exists():
        pytest.skip("wine makes no symbolic links.")
    Path("hard").hardlink_to("data")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for _ in ("cold", "warm"):
        status, _, err = tensorweld(line)
        assert (status, "would destroy" in err) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("command", ["compile -o", "run -o", "explain --html"])
@pytest.mark.linux
def test_outputs_keep_their_mode_and_may_be_devices(tensorweld, command):
    (output := Path("output")).touch(0o600)
    assert tensorweld(f"{command} output model.onnx")[0] == 0
    assert (output.stat().st_mode & 0o777, output.stat().st_size > 0) == (0o600, True)
    output.chmod(0o400)
    assert tensorweld(f"{command} output model.onnx")[0] == 1
    assert tensorweld(f"{command} {os.devnull} model.onnx")[0] == 0
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(Path("pipe").read_bytes)
        assert tensorweld(f"{command} pipe model.onnx")[0] == 0
        assert received.result()[:4] == output.read_bytes()[:4]


@pytest.mark.linux
def test_an_output_on_standard_output_is_all_that_is_written_there(tensorweld):
    line = [sys.executable, "-m", "tensorweld", "compile", "model.onnx", "-o", "/dev/stdout"]
    with open("piped.tw", "wb") as file:
        subprocess.run(line, stdout=file, check=True)
    assert tensorweld("run piped.tw")[:2] == (0, "file: float32[1, 16, 7]\n")
