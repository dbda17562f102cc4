"""From LLVM text to object files. It imports nothing of ours, so that it starts quickly alone.

As a script it is a helper process. It takes llvmlite's folder and a folder of work, and reads the
name of a job from each line of its input.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

if __name__ == "__main__":
    sys.path.append(sys.argv[1])

import llvmlite.binding as llvm

WAITING, TAKEN, DONE = ".waiting", ".taken", ".o"


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str
    is_far: bool


@cache
def machine(processor: Processor, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    reloc, model = ("static", "large") if processor.is_far else ("pic", "small")
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, level, reloc, model
    )


def optimised(text: str, processor: Processor, context: Any) -> Any:
    module, tuned = llvm.parse_assembly(text, context), machine(processor)
    module.triple, module.data_layout = processor.triple, str(tuned.target_data)
    module.verify()  # LLVM's own assertions would end the process.
    # The code arrives scheduled, so it needs only its variables in registers and a tidy-up.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(tuned, llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, processor: Processor, is_hot: bool) -> bytes:
    with llvm.create_context() as context, optimised(text, processor, context) as module:
        return bytes(machine(processor, 2 if is_hot else 0).emit_object(module))


def claim(job: str) -> bool:
    """Of the processes that try, one succeeds."""
    try:
        os.close(os.open(job + TAKEN, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except OSError:
        return False
    return True


def _help(folder: str) -> None:
    for line in sys.stdin:
        if claim(job := os.path.join(folder, line.strip())):
            with open(job + WAITING, "rb") as file:
                text, processor, is_hot = json.load(file)
            with open(job + WAITING, "wb") as file:
                file.write(object_code(text, Processor(*processor), is_hot))
            os.replace(job + WAITING, job + DONE)
    shutil.rmtree(folder, ignore_errors=True)  # Whoever started it has died.


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _help(sys.argv[2])
