import os
import signal
import stat

import pytest

from tensorweld.formats import files
from tests.serving.models import run_script


@pytest.fixture(params=["unnamed", "named"])
def path(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (path := tmp_path / "old [1].tw").write_bytes(b"the old contents")
    return path


def write(path, contents=b"new"):
    with files.writing(path) as file:
        file.write(contents)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
@pytest.mark.linux
def test_the_mode_and_owner_stay_also_through_a_link(path, mode):
    if os.geteuid() == 0:
        os.chown(path, 4321, 8765)
    path.chmod(mode)
    os.utime(path, (5, 5))
    before = path.stat()
    (link := path.with_name("link")).symlink_to(path.name)
    write(link)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )
    assert after.st_mtime > 5
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")


@pytest.mark.linux
def test_a_new_file_follows_the_umask(path):
    write(new := path.with_name("new"))
    assert new.stat().st_mode == path.stat().st_mode


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="old"):
        write(path)
    assert path.read_bytes() == b"the old contents"


def test_a_failure_leaves_only_the_old_file(path):
    with pytest.raises(TypeError):
        write(path, None)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"the old contents"]


def refuse(*_):
    raise PermissionError(13, "Permission denied")


def test_a_file_that_cannot_be_replaced_is_left_whole(path, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(files.Draft, "publish", refuse)
    with pytest.raises(PermissionError), files.writing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid() != 0, reason="Only root can give a file away."
)
@pytest.mark.linux
def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(path, monkeypatch):
    path.write_bytes(b"old")
    os.chown(path, 1234, 1234)
    path.chmod(0o660)
    monkeypatch.setattr(os, "fchown", refuse)
    with files.writing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.linux
def test_pipes_and_descriptors_are_written_through(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert (reader.read(), stat.S_ISFIFO(pipe.stat().st_mode)) == (b"new", True)
    with path.open("rb") as reader:
        write(type(path)(f"/dev/fd/{reader.fileno()}"))
        assert reader.read() == b"new"


@pytest.mark.linux
def test_the_draft_of_a_killed_writer_goes_but_a_live_one_stays(path):
    script = """
        from pathlib import Path
        from tensorweld.formats import files
        if sys.argv[2] == "False":
            vars(os).pop("O_TMPFILE", None)
        with files.writing(Path(sys.argv[1])):
            os.kill(os.getpid(), 9)
    """
    assert run_script(script, path, hasattr(os, "O_TMPFILE")).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"the old contents"
    with files.writing(path) as slow:
        write(path, b"quick")
        slow.write(b"slow")
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"slow"]
