"""A session's calls as a Chrome trace, with the events that ONNX Runtime's tools look for."""

import json
import os
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from tensorweld.model import Model
from tensorweld.onnx.environment import CPU

_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self._path, self.start_ns = f"{prefix}_{stamp}.json", time.time_ns()
        self._events: list[dict[str, Any]] = []

    def note(self, name: str, start_ns: int) -> None:
        """Something that the session did from then until now."""
        self._add("Session", name, start_ns, time.time_ns() - start_ns, {})

    def note_run(self, model: Model, feeds: Mapping[str, Any], start_ns: int) -> None:
        """A call is one native function, so its kernels are timed in further runs."""
        self.note("model_run", start_ns)
        for number, kernel in enumerate(model.profile(feeds).kernels):
            details = {
                "op_name": "+".join(kernel.patterns or dict.fromkeys(kernel.ops)),
                "provider": CPU,
                "node_index": str(number),
                "nodes": list(kernel.origins),
            }
            name = kernel.origins[0] if kernel.origins else f"kernel_{number}"
            length = round((kernel.seconds or 0) * 1e9)
            self._add("Node", f"{name}_kernel_time", start_ns, length, details)
            start_ns += length

    def write(self) -> str:
        Path(self._path).write_text("[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n")
        return self._path

    def _add(self, kind: str, name: str, start_ns: int, length_ns: int, details: object) -> None:
        if len(self._events) < _MOST_EVENTS:
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"dur": length_ns // 1000, "ts": (start_ns - self.start_ns) // 1000, "ph": "X"}
            self._events.append({"cat": kind, **where, **when, "name": name, "args": details})
