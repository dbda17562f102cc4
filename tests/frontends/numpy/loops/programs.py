"""Random Python programs with nested loops, branches, early exits and writes.

Each takes `x` of shape (n,), `a` of (n, m), whole numbers `p` of (n,) and a float `s`.
"""

import importlib.util
import zlib
from typing import NamedTuple

import numpy as np

_ARRAYS = {"x": "n", "y": "n", "z": "m", "a": "nm", "b": "nm"}
_WRITTEN = ["y", "y", "z", "b", "b"]
_START = [
    "n, m = a.shape",
    "y, z, b = x * 0.5, np.zeros(m), a.copy()",
    "t, u, k = s, 0.25, 0",
]
_RESULTS = "t, u, k, y, z, b"


class Counter(NamedTuple):
    name: str
    axis: str
    """It stays below this size, and is not negative."""


class Place(NamedTuple):
    counters: tuple[Counter, ...] = ()
    loops: int = 0
    depth: int = 0


class Program:
    def __init__(self, random):
        self.random, self.choice = random, random.choice
        # Unless a program mostly reads what it does not write, none of its loops is parallel.
        self.feedback = self.choice([0.0, 0.2, 0.6])
        self.exits = self.choice([0.0, 0.3, 0.6])
        body = [line for _ in range(self.choice([1, 1, 2])) for line in self.loop(Place())]
        lines = ["def program(x, a, p, s):", *indented([*_START, *body, f"return {_RESULTS}"])]
        self.source = "\n".join(["import numpy as np", *lines, ""])

    def chance(self, odds):
        return self.random.random() < odds

    def block(self, at, most=2):
        at = at._replace(depth=at.depth + 1)
        count = self.random.randint(1, most)
        return indented([line for _ in range(count) for line in self.statement(at)])

    def statement(self, at):
        if at.depth < 3 and self.chance(0.45 / at.depth):
            return self.loop(at)
        if at.depth < 4 and self.chance(0.25):
            return self.branch(at)
        return [self.assignment(at)]

    def loop(self, at):
        name, axis = "ijlq"[at.loops], self.choice("nnm")
        inside = Place((*at.counters, Counter(name, axis)), at.loops + 1, at.depth)
        if self.chance(0.15):
            test = self.choice(["", f" and {self.condition(at)}"])
            head = [f"w{name} = 0", f"while w{name} < {axis}{test}:"]
            step = [f"{name} = w{name}", f"w{name} += {self.choice([1, 1, 2])}"]
            return [*head, *indented(step), *self.block(inside)]
        if axis == "n" and self.chance(0.1):
            target = self.choice("tu")
            head = [f"for {name}, item in enumerate({self.choice('xy')}):"]
            return [*head, *indented([f"{target} = 0.5 * {target} + item"]), *self.block(inside)]
        ranges = [axis] * 5 + [f"1, {axis} - 1", f"{axis} - 1, -1, -1", f"1, {axis}, 2"]
        ranges.append(f"min({axis}, 2)")
        for outer in at.counters:
            if outer.axis == axis:
                ranges += [outer.name, f"{outer.name} + 1, {axis}", f"{outer.name}, -1, -1"] * 2
            if outer.axis == axis == "n":
                ranges.append(f"p[{outer.name} - 1], p[{outer.name}]")
        return [f"for {name} in range({self.choice(ranges)}):", *self.block(inside, 3)]

    def branch(self, at):
        lines = [f"if {self.condition(at)}:"]
        if self.chance(self.exits):
            before = self.block(at, 1) if self.chance(0.4) else []
            exit = self.choice(["break", "break", "continue", "continue", f"return {_RESULTS}"])
            return [*lines, *before, *indented([exit])]
        lines += self.block(at)
        if self.chance(0.15):
            lines += [f"elif {self.condition(at)}:", *self.block(at, 1)]
        return [*lines, "else:", *self.block(at)] if self.chance(0.4) else lines

    def condition(self, at, depth=1):
        if depth and self.chance(0.2):
            first, second = self.condition(at, 0), self.condition(at, 0)
            return f"({first} {self.choice(['and', 'or', 'and not'])} {second})"
        if self.chance(0.3):
            index = self.index(at, self.choice("nm"))
            return f"{index} {self.choice(['> 3', '% 3 == 1', '!= k', '< m - 2', '== 0'])}"
        # The offset keeps two equal values, rounded differently, from deciding anything.
        other = self.choice(["0.137", "-0.61", "1.13", f"{self.scalar(at, 0)} + 0.137"])
        return f"{self.scalar(at, 1)} {self.choice(['<', '>', '>='])} {other}"

    def index(self, at, axis):
        own = [x.name for x in at.counters if x.axis == axis]
        if not own:
            others = [f"{x.name} % {axis}" for x in at.counters]
            return self.choice(["0", "-1", f"{axis} // 2", *others])
        i, j = self.choice([own[-1], *own]), self.choice(at.counters).name
        rare = [f"{i} - 1", f"{i} - 1", f"{axis} - 1 - {i}", f"{i} // 2", f"({i} + {j}) % {axis}"]
        rare += [f"min({i} + 1, {axis} - 1)", f"k % {axis}", f"-{i}", "0"]
        rare += [f"p[{i}]"] * 2 * (axis == "n")
        if self.chance(0.01):
            return f"{i} + 1"  # This one can be out of range.
        return i if self.chance(0.7) else self.choice(rare)

    def span(self, at, axis):
        """A slice. Those of one text have one length."""
        spans = [":", ":", "1:-1", "::2"]
        for i in (x.name for x in at.counters if x.axis == axis):
            spans += [f":{i}", f":{i} + 1", f"{i}:", f"{i} + 1:", f"{i}:{i} + 3", f"{i}::-1"]
            spans += [f"p[{i} - 1]:p[{i}]"] * (axis == "n")
        return self.choice(spans)

    def source_array(self, axis=""):
        names = [name for name, axes in _ARRAYS.items() if axis in axes]
        return self.choice([x for x in names if (x in _WRITTEN) <= self.chance(self.feedback)])

    def element(self, at, name, along="", span=""):
        parts = (span if axis == along else self.index(at, axis) for axis in _ARRAYS[name])
        return f"{name}[{', '.join(parts)}]"

    def vector(self, at, axis, span, depth=1):
        first = self.element(at, self.source_array(axis), axis, span)
        if not depth:
            return first
        forms = [
            lambda: first,
            lambda: f"np.tanh({first} * {self.vector(at, axis, span, 0)})",
            lambda: f"({first} - {self.vector(at, axis, span, 0)}) * 0.5",
            lambda: f"{first} * np.sin({self.scalar(at, 0)})",
        ]
        return self.choice(forms)()

    def scalar(self, at, depth=2):
        if not depth or self.chance(0.3):
            if self.chance(self.feedback / 2):
                return self.choice("tu")
            return "s" if self.chance(0.1) else self.element(at, self.source_array())

        def part():
            return self.scalar(at, depth - 1)

        axis = self.choice("nm")
        span = self.span(at, axis)
        forms = [
            lambda: f"({part()} {self.choice('+-')} {part()}) * 0.5",
            lambda: f"{part()} * np.tanh({part()})",
            lambda: f"np.sin({part()})",
            lambda: f"{part()} / (1 + {part()} ** 2)",
            lambda: f"abs({part()} - 0.137)",
            lambda: f"{self.choice(['min', 'max'])}({part()}, {part()} + 0.137)",
            lambda: f"({part()} if {self.condition(at, 0)} else {part()})",
            lambda: f"{part()} * (0.1 * ({self.index(at, axis)}))",
            lambda: f"0.1 * np.sum({self.vector(at, axis, span)})",
            lambda: f"0.1 * ({self.vector(at, axis, span, 0)} @ {self.vector(at, axis, span, 0)})",
        ]
        return self.choice(forms)()

    def assignment(self, at):
        name, how = self.choice(_WRITTEN), self.choice(["=", "=", "+=", "+=", "-="])
        axis = self.choice(_ARRAYS[name])
        span, total = self.span(at, axis), self.choice("tu")
        forms = [
            *[lambda: f"{self.element(at, name)} {how} {self.scalar(at)}"] * 8,
            *[lambda: f"{self.element(at, name, axis, span)} {how} {self.vector(at, axis, span)}"]
            * 4,
            *[lambda: f"{total} {how} {self.scalar(at)}"] * 4,
            lambda: f"{self.element(at, name, axis, span)} *= np.cos({self.scalar(at, 1)})",
            lambda: f"{total} = {self.choice(['min', 'max'])}({total}, {self.scalar(at, 1)})",
            lambda: f"t, u = u, np.tanh(t + {self.scalar(at, 1)})",
            lambda: self.choice(["k += 1", "k = (3 * k + 1) % 7"]),
            lambda: "{0}, {1} = {1}, {0}".format(*(self.element(at, name) for _ in range(2))),
            lambda: self.choice(["y += 0.1 * (b @ z)", "z[:] = np.tanh(y @ a)", "b *= 0.9"]),
        ]
        return self.choice(forms)()


def indented(lines):
    return [f"    {line}" for line in lines]


def function_of(source, folder):
    """From a file, since a loop compiles only if its source can be read."""
    path = folder / f"program_{zlib.crc32(source.encode())}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.program


def arguments(n, m):
    rng = np.random.default_rng(n)
    return rng.normal(size=n), rng.normal(size=(n, m)), rng.integers(0, n or 1, n), np.float64(0.3)
