"""Products of one row, such as a decoded token's, as plain sums.

Reading the weights is then all the work. A tile of the tensor cores would be mostly padding, and so
wide that most processors had none.
"""

from dataclasses import replace

from tensorweld.backends.cuda.arithmetic import accumulated_as
from tensorweld.backends.cuda.target import Ceilings
from tensorweld.ir.element import Apply, Axis, Contract, Expr, Reduce
from tensorweld.ir.size import FloorDiv, atoms_of
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.kernel.traverse import Rebuilder, loads_in
from tensorweld.ops import maps
from tensorweld.ops.matmul import sum_of_products

_MOST_CODES_IN_A_BYTE = 4


def has_one_row(kernel: Kernel, ceiling: Ceilings) -> bool:
    return kernel.has_products and ceiling(kernel.groups * kernel.period) == 1


def as_sum(stage: Stage) -> Stage:
    """Codes that share a byte make one term, so that neighbouring lanes read neighbouring bytes."""
    if not isinstance(body := stage.body, Contract):
        return stage
    total = sum_of_products(body.over, body.left, body.right, accumulated_as(stage.tensor.dtype))
    *outer, last = body.over
    divisors = [
        atom.operands[1]
        for load in loads_in(body.right)
        for size in load.index
        for atom in atoms_of(size)
        if isinstance(atom, FloorDiv) and atom.operands[0] == last.size
    ]
    count = max(
        (n for n in divisors if isinstance(n, int) and n <= _MOST_CODES_IN_A_BYTE), default=1
    )
    if count > 1 and last.extent % count == 0:
        byte = Axis(f"{last.name}byte", last.extent // count)
        value: Expr = Rebuilder({last: byte.position * count}).expr(total.value)
        for code in range(1, count):
            term = Rebuilder({last: byte.position * count + code}).expr(total.value)
            value = Apply(maps.add, (value, term), value.dtype)
        total = Reduce(maps.add, 0, (*outer, byte), value)
    return replace(stage, body=total)
