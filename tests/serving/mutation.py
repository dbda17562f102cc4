"""Seeded damage to small ONNX and saved files. `python -m tests.serving.mutation FIRST END` runs
those cases, and fails unless each gives a result or a TensorweldError."""

import faulthandler
import io
import random
import sys
import tempfile
import traceback
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np

import tensorweld as tw
from tensorweld.formats.container import Reader, Writer
from tensorweld.model.saved import as_bytes
from tests.guards import guard_pages
from tests.serving.models import CASES, proto

INTEGERS = [0, 1, -1, 2, 3, -2, 5, 7, 64, -65, 2**40, 2**63 - 1, -(2**63)]
TEXTS = ["", "x", "y", 'a"b\n<i>%s{', "batch", "float64", "int64", "bool"]
OPERATORS = ["Add", "Gather", "Reshape", "Expand", "Tile", "Pad", "TopK", "Gemm", "CumSum", "Pow"]
PRIMITIVES = ["add", "sum", "exp", "matmul", "gather", "reshape", "broadcast", "concat", "iota"]
SECONDS_PER_CASE = 30


def damage_bytes(rng, data):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at : at + rng.choice([1, 8, len(data)])]
        case 1:
            data[at:at] = data[rng.randrange(len(data)) :][: rng.randrange(1, 40)]
        case 2:
            data[at] = rng.randrange(256)
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def fields_of(message):
    for field, value in message.ListFields():
        items = list(value) if field.is_repeated else [value]
        if field.is_repeated:
            yield from ((value, n) for n in range(len(items)))
        elif not field.message_type:
            yield message, field.name
        for item in items if field.message_type else ():
            yield from fields_of(item)


def damage_proto(rng, model):
    holder, key = rng.choice(list(fields_of(model)))
    old = getattr(holder, key) if isinstance(key, str) else holder[key]
    names = [name for node in model.graph.node for name in node.output]
    choices = {int: INTEGERS, float: [0.0, np.nan], str: TEXTS + names, bytes: [b"", b"\xff" * 8]}
    try:
        if isinstance(key, str):
            setattr(holder, key, rng.choice(OPERATORS if key == "op_type" else choices[type(old)]))
        elif type(old) in choices and rng.random() < 0.8:
            holder[key] = rng.choice(choices[type(old)])
        else:
            del holder[key]
    except ValueError:  # Protobuf itself refuses the number.
        return damage_proto(rng, model)
    return model.SerializeToString()


def places_in(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places_in(data[key])


def damage_documents(rng, documents):
    name = rng.choice([*documents, *["graph"] * 6 * ("graph" in documents)])
    holder, key = rng.choice(list(places_in(documents[name])))
    alike = {int: INTEGERS, bool: [True, False], str: PRIMITIVES if key == "op" else TEXTS}
    if type(holder[key]) in alike and rng.random() < 0.85:
        holder[key] = rng.choice(alike[type(holder[key])])
    elif rng.random() < 0.5:
        del holder[key]
    else:
        holder[key] = rng.choice([None, [], {}, 1.5, True, 3, "n", {"size": [[-1, "batch"]]}])


def rewritten(data, edit):
    """A saved file with edited documents and new checksums, so that the edit gets past them."""
    reader, writer = Reader(data), Writer(file := io.BytesIO())
    documents = {x: reader.document(x) for x in ("model", "graph", "onnx") if reader.has(x)}
    edit(documents)
    for number in range(len(reader._blobs)):
        writer.add_bytes(reader.blob(number).tobytes())
    for name, document in documents.items():
        writer.add_document(name, document)
    writer.finish()
    return file.getvalue()


@cache
def saved_bytes(text):
    return as_bytes(tw.compile(proto(text))._parts)


def run_case(seed, path):
    rng = random.Random(seed)
    text, feeds = rng.choice(list(CASES.values()))
    kind = rng.choices(["bytes", "proto", "saved bytes", "documents"], [3, 3, 1, 3])[0]
    if kind == "bytes":
        path.write_bytes(damage_bytes(rng, proto(text).SerializeToString()))
    elif kind == "proto":
        path.write_bytes(damage_proto(rng, proto(text)))
    elif kind == "saved bytes":
        path.write_bytes(damage_bytes(rng, saved_bytes(text)))
    else:
        path.write_bytes(rewritten(saved_bytes(text), partial(damage_documents, rng)))
    with guard_pages():
        (tw.compile if kind in ("bytes", "proto") else tw.load)(path).run(feeds)


def main(first, end):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    faulthandler.enable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, end):
            print(seed, end="\r", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
            try:
                run_case(seed, Path(folder, "model"))
                outcomes["ran"] += 1
            except tw.TensorweldError:
                outcomes["refused"] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(*(f"{outcomes[name]} {name}" for name in ("ran", "refused", "failed")), sep=", ")
    return outcomes["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
