"""The built-in patterns that are formulas, each with the spellings that algebra does not cover."""

import math
from collections.abc import Callable
from typing import TypeVar

from tensorweld.fusion.patterns.elements import Element, axes_in
from tensorweld.fusion.patterns.match import Match
from tensorweld.fusion.patterns.matcher import Anywhere, Either, Pattern, Such, Variable, call
from tensorweld.ir.element import Axis

P = TypeVar("P", bound=Pattern)

ANY = Such(lambda element: True)
_CONSTANT = Such(lambda element: element.tensor.value is not None)
# What may come between attention's scores and its softmax: scales, masks and a soft cap.
_SCORE_STEPS = ("add", "sub", "mul", "div", "where", "maximum", "tanh")
_MOST_SCORE_STEPS = 8


def _made_by(name: str) -> Variable:
    return Variable(Such(lambda element: element.inside and element.name == name))


def _marked(mark: str) -> Pattern:
    return Such(lambda x: x.node is not None and x.inside and mark in x.node.provenance.marks)


def _optional(x: P, wrap: Callable[[P], Pattern]) -> Pattern:
    return Either(x, wrap(x))


def _relu(x: Variable) -> Pattern:
    positive, negative = Either(x > 0, x >= 0), Either(x < 0, x <= 0)
    forms = [call("where", positive, x, 0), call("where", negative, 0, x), x * positive]
    return Either(call("maximum", x, 0), *forms, (x + abs(x)) / 2)


def _sigmoid(x: Variable) -> Pattern:
    grown = call("exp", x)
    forms = [1 / (1 + call("exp", -x)), grown / (1 + grown), (1 + call("tanh", x / 2)) / 2]
    return Either(call("sigmoid", x), *forms)


def _gelu(x: Variable) -> Pattern:
    c, k = math.sqrt(2 / math.pi), 0.044715
    cubic = Either(c * (x + k * x**3), c * x * (1 + k * x**2), x * (c + c * k * x**2))
    curve = Either(call("erf", x / math.sqrt(2)), call("tanh", Either(cubic, c * x + c * k * x**3)))
    return Either(x / 2 * (1 + curve), x * (0.5 + curve / 2))


def _activation(of: Pattern) -> Pattern:
    x = Variable(of)
    return Either(_relu(x), _sigmoid(x), call("tanh", x), x * _sigmoid(x), _gelu(x))


def _broadcast(found: Match, x: Variable, *others: Variable) -> bool:
    def extent(variable: Variable) -> tuple[frozenset[Axis], int]:
        return found[variable].axes, max(alias.rank for alias in found[variable].aliases)

    axes, rank = extent(x)
    given = [extent(other) for other in others if other in found.bound]
    # Against a batch of one, only the rank shows a broadcast.
    return all(along < axes or (along == axes and fewer < rank) for along, fewer in given)


def _affine() -> Pattern:
    x, scale, shift = Variable(), Variable(), Variable()
    return (x * scale + shift).only_if(lambda found: _broadcast(found, x, scale, shift))


def _sigmoid_mul() -> Pattern:
    return _sigmoid(Variable()) * Such(lambda element: element.scalar != 1)


def _with_bias(product: Variable, negated: bool = False) -> Pattern:
    bias = Variable()

    def is_vector(found: Match) -> bool:
        *_, row, column = found[product].index
        return found[bias].axes == (axes_in(column) or axes_in(row))

    return (product - bias if negated else product + bias).only_if(is_vector)


def _matmul_activation(biased: bool) -> Pattern:
    product, negated = Variable(ANY @ ANY), Variable(-ANY @ ANY)
    # In 1 / (1 + exp(-x @ w - b)), the minus binds to x.
    logistic = 1 / (1 + call("exp", _with_bias(negated, negated=True) if biased else negated))
    return Either(_activation(_with_bias(product) if biased else product), logistic)


def _swiglu() -> Pattern:
    x = Variable()
    gate, up = (Variable(_optional(Variable(x @ ANY), _with_bias)) for _ in range(2))
    return gate * _sigmoid(gate) * up


def _variance(x: Variable) -> Pattern:
    centred = Variable(x - call("mean", x))
    return call("mean", Either(centred**2, abs(centred) ** 2))


def _scaled_by_root(x: Pattern, square: Pattern) -> Pattern:
    """x/sqrt(square + eps), where gamma may be multiplied in first."""
    eps = Such(lambda element: not element.axes)
    return _optional(x / Either(square + eps, square) ** 0.5, lambda y: y * ANY)


def _layer_norm(x: Variable) -> Pattern:
    mean = Variable(call("mean", x))
    raw = _optional(call("mean", x**2) - mean**2, lambda y: call("maximum", y, 0))
    variance = Variable(Either(_variance(x), Variable(_variance(x) ** 0.5) ** 2, raw))
    return _scaled_by_root(x - mean, variance)


def _within_samples(found: Match) -> bool:
    """Statistics taken across the first axis are those of a batch norm in training."""
    first = found.reductions[0]
    return bool(first.node and (0 not in first.node.attrs["axes"] or not first.axes))


def _rms_norm(x: Variable) -> Pattern:
    return _scaled_by_root(x, call("mean", x**2))


def _residual() -> Variable:
    x, residual = Variable(), Variable()
    total = _optional(x + residual, lambda y: y + ANY)
    return Variable(total.only_if(lambda found: found[x].axes == found[residual].axes))


def _batch_norm(x: Variable, whole: bool = False) -> Pattern:
    """Unless it must be `whole`, the normalisation is enough, before gamma and beta."""
    computed = Either(call("sum", ANY), call("sum", ANY) * ANY, call("sum", ANY) / ANY)
    mean, var = (Variable(Such(lambda y: not computed.matches(y, anywhere=True))) for _ in range(2))
    gamma, beta, folded = Variable(), Variable(), Variable(_CONSTANT)
    root = (var + Such(lambda element: not element.axes)) ** -0.5
    scale = Variable(Anywhere(_optional(root, lambda y: y * gamma)))
    scaled = Either(
        *((x - mean) * factor for factor in (scale, scale * gamma)),
        *((x - mean) / Anywhere(1 / root) * factor for factor in (1, gamma)),
    )
    forms = Either(
        _optional(scaled, lambda y: y + beta) if whole else scaled,
        x * scale + Anywhere(beta - mean * scale),
        # With constant statistics, the root has been worked out already.
        (x - mean) * Either(folded * gamma, gamma / folded) + beta,
    )
    return forms.only_if(lambda found: _broadcast(found, x, mean, var, folded, gamma, beta))


def _conv_bn() -> Pattern:
    return _batch_norm(Variable(_optional(_made_by("conv"), lambda y: y + ANY)), whole=True)


def _exponentials(logits: Variable, combine: Callable[[Pattern], Pattern]) -> Pattern:
    """`combine(exp(logits))` over the sum of those exponentials."""
    powers, peak = Variable(call("exp", logits)), Variable(call("max", ANY))
    total = _optional(call("sum", powers), lambda y: call("where", ANY, 1, y))

    def shift_cancels(found: Match) -> bool:
        shifts = (ANY - peak).match(found[logits], Match(anywhere=True))
        row = found.span(found.reductions[-1])
        return not any(found.varies(shift[peak]) & row for shift in shifts)

    return (combine(powers) / total).only_if(shift_cancels)


def _softmax(logits: Variable) -> Pattern:
    def log_total(x: Pattern) -> Pattern:
        return call("log", call("sum", call("exp", x)))

    peak = Variable()
    through_log = call("exp", logits - Either(log_total(logits), log_total(logits - peak) + peak))
    return Either(_exponentials(logits, lambda powers: powers), through_log)


def _are_scores(element: Element) -> bool:
    level = {element}
    for _ in range(_MOST_SCORE_STEPS):
        level = {x for x in level if x.inside and x.axes == element.axes}
        if any(x.name == "matmul" for x in level):
            return True
        level = {operand for x in level if x.name in _SCORE_STEPS for operand in x.operands}
    return False


def _attention() -> Pattern:
    scores = Variable(Such(_are_scores))

    def weighing(weights: Pattern) -> Variable:
        return Variable(Either(weights @ ANY, ANY @ weights))

    def over_keys(pattern: Pattern, mixed: Variable) -> Pattern:
        return pattern.only_if(lambda m: m.span(m[mixed]) == m.span(m.reductions[-1]))

    mixed = weighing(_optional(_softmax(scores), lambda y: call("where", ANY, 0, y)))
    unnormalised = weighing(call("exp", scores))
    divided_last = _exponentials(scores, lambda powers: unnormalised)
    return Either(over_keys(mixed, mixed), over_keys(divided_last, unnormalised))


def built_in_formulas() -> dict[str, Pattern]:
    relu_add = _relu(Variable(ANY + ANY))
    folded = _optional(_marked("conv_bn"), lambda y: y + _CONSTANT)
    return {
        "attention": _attention(),
        "swiglu": _swiglu(),
        "conv_bn_activation": _activation(Either(folded, _conv_bn())),
        "conv_bn": _conv_bn(),
        "matmul_bias_activation": _matmul_activation(biased=True),
        "matmul_activation": _matmul_activation(biased=False),
        "matmul_bias": _with_bias(Variable(ANY @ ANY)),
        "residual_layer_norm": _layer_norm(_residual()),
        "residual_rms_norm": _rms_norm(_residual()),
        "layer_norm": _layer_norm(Variable()).only_if(_within_samples),
        "batch_norm": _batch_norm(Variable()),
        "softmax": _softmax(Variable()),
        "square_mean_to_variance": _variance(Variable()),
        "sum_div_to_mean": call("mean", ANY),
        "add_relu_mul": Variable(relu_add) * ANY,
        "relu_add": relu_add,
        "sigmoid_mul": _sigmoid_mul(),
        "tanh_scale": call("tanh", ANY) * Either(ANY, 1 / _CONSTANT),
        "affine": _affine(),
        "add_mul": (ANY + ANY) * ANY,
        "mul_add": ANY * ANY + ANY,
    }
