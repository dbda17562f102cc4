"""Processes that run LLVM while Python goes on scheduling. One lock rules out threads for that.

Jobs and results are files in a private folder, so nobody waits on a full pipe. Whatever a helper
leaves undone, for any reason, its owner compiles.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tensorweld.backends.cpu.loop_ir import emitter, llvm
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.target import Target

_POLL_SECONDS = 0.002


class Helpers:
    def __init__(self, count: int, target: Target) -> None:
        self._processor, self._folder = llvm.processor_of(target), tempfile.mkdtemp("-tensorweld")
        self._processes: list[subprocess.Popen[bytes]] = []
        # In a frozen or embedded program, the executable is not Python.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        command = sys.executable, "-I", "-S", emitter.__file__, llvm.HOME, self._folder
        quiet = subprocess.DEVNULL
        with suppress(OSError):
            for _ in range(count if is_python and not hasattr(sys, "frozen") else 0):
                self._processes.append(
                    subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
                )

    def _job(self, function: Function) -> str:
        return str(Path(self._folder, function.name))

    def offer(self, function: Function) -> None:
        with suppress(OSError):
            job = json.dumps([function.text, self._processor, function.is_hot])
            Path(self._job(function) + emitter.WAITING).write_text(job)
            for process in self._processes:
                assert process.stdin
                process.stdin.write(f"{function.name}\n".encode())

    def take_back(self, function: Function) -> bool:
        """Whether no helper has started on it, or will."""
        return emitter.claim(self._job(function))

    def result(self, function: Function) -> bytes | None:
        """Of one that could not be taken back. None if a helper has failed."""
        done = Path(self._job(function) + emitter.DONE)
        taken = done.with_suffix(emitter.TAKEN)
        while taken.exists() and not done.exists():
            if not self._processes or any(x.poll() is not None for x in self._processes):
                break
            time.sleep(_POLL_SECONDS)
        return done.read_bytes() if done.exists() else None

    def close(self) -> None:
        for process in self._processes:
            with process:
                process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
