"""A graph as text, one node a line."""

from textwrap import indent

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that a terminal only shows it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_graph(graph: Graph) -> str:
    names = {x: printable(x.name) or f"%input{n}" for n, x in enumerate(graph.inputs)}

    def name(x: Tensor) -> str:
        if x.scalar is not None:
            return f"{x.scalar:.8g}" if x.dtype.is_float else str(x.scalar)
        return names.get(x) or f"{printable(x.name) or 'constant'}:{x.type}"

    lines = [f"graph({', '.join(f'{names[x]}: {x.type}' for x in graph.inputs)}):"]
    lines += [f"  check {check}" for check in graph.checks]
    for node in graph.nodes:
        for x in node.outputs:
            names[x] = f"%{len(names) - len(graph.inputs)}"
        bodies = [value for value in node.attrs.values() if isinstance(value, Graph)]
        attrs = [f"{k}={v!r}" for k, v in node.attrs.items() if not isinstance(v, Graph)]
        results = ", ".join(f"{names[x]}: {x.type}" for x in node.outputs)
        call = f"{node.op.name}({', '.join([*map(name, node.inputs), *attrs])})"
        note = ", ".join(filter(None, [node.origin, node.made_by and f"by {node.made_by}"]))
        lines.append(printable(f"  {results} = {call}" + (f"  # {note}" if note else "")))
        lines += [indent(format_graph(body), "    ") for body in bodies]
    lines.append(f"  return {', '.join(map(name, graph.outputs))}")
    return "\n".join(lines)
