"""Whether anybody else could have put something in the cache, whose native code gets run."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path


def is_exposed(status: os.stat_result, is_parent: bool = False) -> bool:
    """Others may add to a sticky parent, such as /tmp, since they cannot replace what is ours."""
    if status.st_uid not in (0, os.geteuid()):
        return True
    if is_parent and status.st_mode & stat.S_ISVTX:
        return False
    shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid, os.geteuid())
    return bool(shared or status.st_mode & stat.S_IWOTH)


def exposed_part(folder: Path) -> Path | None:
    """The first on the way to a resolved folder that others control. The rest need not exist."""
    with suppress(OSError):
        for part in (*reversed(folder.parents), folder):
            if is_exposed(part.lstat(), is_parent=part != folder):
                return part
    return None


def make_private(folder: Path) -> None:
    """`mkdir` would give the parents the usual mode."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


@cache
def _is_own_group(group_id: int, user_id: int) -> bool:
    """Many systems give each user a group of that name, and make new folders writable by it."""
    with suppress(KeyError):
        user, group = pwd.getpwuid(user_id).pw_name, grp.getgrgid(group_id)
        return user_id != 0 and group.gr_name == user and set(group.gr_mem) <= {user}
    return False
