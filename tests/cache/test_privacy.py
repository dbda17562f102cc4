import os
import stat

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.runtime import objects
from tensorweld.cache import store
from tests.frontends.onnx.text import parse
from tests.serving.models import dense_in_numpy, proto, rows


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "above" / "cache"))
    monkeypatch.setattr(objects, "_memo", {})
    onnx.save(proto(), tmp_path / "model.onnx")
    return tmp_path / "above" / "cache"


@pytest.mark.linux
def test_all_that_the_cache_makes_is_for_its_owner_alone(tmp_path, folder):
    umask = os.umask(0)
    try:
        tw.compile(tmp_path / "model.onnx")
    finally:
        os.umask(umask)
    made = [folder.parent, *folder.parent.rglob("*")]
    modes = {(x.is_dir(), stat.S_IMODE(x.stat().st_mode)) for x in made}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("part", ["..", ".", "kernels", "kernels/*"])
@pytest.mark.parametrize("exposure", ["mode", "owner", "group"])
@pytest.mark.linux
def test_nothing_is_read_where_others_could_write(folder, part, exposure):
    if exposure != "mode" and os.geteuid():
        pytest.skip("only root can give a file away")
    (entry := store.Entry(store.KERNELS, "key")).write(b"code")
    assert entry.read() == b"code"
    path = entry.path if "*" in part else folder / part
    os.chown(path, 4321 if exposure == "owner" else -1, 4321 if exposure == "group" else -1)
    path.chmod({"mode": 0o702, "owner": 0o700, "group": 0o720}[exposure])
    with pytest.warns(UserWarning, match="other users"):
        assert entry.read() is None


@pytest.mark.linux
def test_only_a_parent_is_made_safe_by_being_sticky(folder):
    (entry := store.Entry(store.KERNELS, "key")).write(b"code")
    folder.chmod(0o1777)
    assert entry.read() == b"code"
    entry.path.parent.chmod(0o1777)
    with pytest.warns(UserWarning, match="other users"):
        assert entry.read() is None


@pytest.mark.linux
def test_an_exposed_cache_stays_empty_and_warns_once(tmp_path, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="TENSORWELD_CACHE_DIR") as seen:
        models = [tw.compile(tmp_path / "model.onnx") for _ in range(2)]
    np.testing.assert_allclose(models[1](rows(3)), dense_in_numpy(rows(3)), rtol=1e-5)
    assert (len(seen), list(folder.iterdir())) == (1, [])


def test_a_number_that_is_part_of_a_kernel_is_not_legible(folder):
    secret = np.float32(1234.5677)
    tw.compile(parse("(float[n] x) => (y) { y = Mul(x, scale) }", scale=np.array(secret)))
    assert any(secret.tobytes() in image for image in objects._memo.values())
    stored = [path.read_bytes() for path in folder.glob("*/*")]
    assert stored
    assert not any(secret.tobytes() in contents for contents in stored)
