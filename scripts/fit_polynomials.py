"""Fit the polynomials of the vector math, and write them to mathlib/coefficients.py.

Each minimises the largest relative error of the function that uses it. Coefficients are rounded
one at a time, lowest first, and the rest are fitted again to make up for it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

mp.mp.prec = 200
ROOT = Path(__file__).parent.parent
OUTPUT = ROOT / "src/tensorweld/backends/cpu/elements/mathlib/coefficients.py"
POINTS = 300


class Fit(NamedTuple):
    note: str
    target: Callable
    weight: Callable
    """Turns an error of the polynomial into the relative error of the result."""
    interval: tuple[float, float]
    terms: dict[str, int]


def atanh_tail(z, skipped):
    """2 atanh(s) / s for z = s * s, less its first terms, over the power of z that follows."""
    return sum(2 * z**n / (2 * (n + skipped) + 1) for n in range(40))


def sine_tail(z):
    return (mp.sinc(mp.sqrt(z)) - 1) / z


def atan_ratio(z):
    return mp.atan(mp.sqrt(z)) / mp.sqrt(z)


def erf_ratio(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


REDUCED = (-0.3467, 0.3467)
ATANH = (0, 0.02944)
FITS = {
    "EXP": Fit(
        "exp(r) = 1 + r P(r), for |r| <= log(2) / 2",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        REDUCED,
        {"float32": 5, "float64": 11},
    ),
    "EXPM1": Fit(
        "expm1(r) = r + r^2 P(r), likewise",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        REDUCED,
        {"float32": 5, "float64": 11},
    ),
    "LOG": Fit(
        "2 atanh(s) = 2 s + s^3 P(s^2), for |s| <= 3 - 2 sqrt(2)",
        lambda z: atanh_tail(z, 1),
        lambda z: z / 2,
        ATANH,
        {"float32": 3, "float64": 7},
    ),
    "PRECISE_LOG": Fit(
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2), likewise",
        lambda z: atanh_tail(z, 2),
        lambda z: z * z / 2,
        ATANH,
        {"float32": 3, "float64": 8},
    ),
    "SINE": Fit(
        "sin(r) = r + r^3 P(r^2), for |r| a little over pi / 2",
        sine_tail,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        (0, 1.63**2),
        {"float32": 4, "float64": 9},
    ),
    "ATAN": Fit(
        "atan(t) = t + t^3 P(t^2), for t <= 1",
        lambda z: (atan_ratio(z) - 1) / z,
        lambda z: z / atan_ratio(z),
        (0, 1),
        {"float32": 8, "float64": 20},
    ),
    "ERF_ROOT": Fit(
        "erf(a) = 1 - (1 + (a + a^2 P(a)) / (2 sqrt(pi)))^-4, for a <= 4",
        lambda a: ((mp.erfc(a) ** -0.25 - 1) * 2 * mp.sqrt(mp.pi) - a) / a**2,
        lambda a: 2 / mp.sqrt(mp.pi) * a**2 * mp.erfc(a) ** 1.25 / mp.erf(a),
        (0, 3.9),
        {"float32": 10},
    ),
    "ERF_NEAR": Fit(
        "erf(a) = a + a P(a^2), for a <= 1",
        lambda z: erf_ratio(z) - 1,
        lambda z: 1 / erf_ratio(z),
        (0, 1),
        {"float64": 12},
    ),
    "ERF_FAR": Fit(
        "erf(1 + u) = 1 - exp(P(u)), for u <= 5",
        lambda u: mp.log(mp.erfc(1 + u)),
        lambda u: mp.erfc(1 + u) / mp.erf(1 + u),
        (0, 5),
        {"float64": 17},
    ),
}


def minimax(columns, residual):
    """The combination of the columns that is nearest to `residual` at its worst point."""
    scale = max(map(abs, residual))
    basis, triangle = np.linalg.qr(np.array(columns, float).T)
    wanted, ones = np.array([r / scale for r in residual], float), np.ones((len(residual), 1))
    solution = linprog(
        [0] * len(columns) + [1],
        np.block([[basis, -ones], [-basis, -ones]]),
        np.concatenate([wanted, -wanted]),
        bounds=(None, None),
    )
    return [scale * mp.mpf(c) for c in np.linalg.solve(triangle, solution.x[:-1])]


def solve(fit, terms, dtype):
    low, high = map(mp.mpf, fit.interval)
    angles = [mp.pi * (n + 0.5) / POINTS for n in range(POINTS)]
    points = np.array([(high + low - (high - low) * mp.cos(angle)) / 2 for angle in angles])
    targets, weights = (np.array(list(map(f, points))) for f in (fit.target, fit.weight))
    powers = np.array([weights * points**n for n in range(terms)])
    coefficients = np.array([mp.mpf(0)] * terms)

    # The linear programme works in float64, so it gets an orthogonal basis, and only corrects.
    basis, mixes = [], []
    for n in reversed(range(terms)):
        column, mix = powers[n], np.array([mp.mpf(k == n) for k in range(terms)])
        for other, other_mix in zip(basis, mixes, strict=True):
            overlap = column @ other
            column, mix = column - other * overlap, mix - other_mix * overlap
        length = mp.sqrt(column @ column)
        basis.append(column / length)
        mixes.append(mix / length)

    for fixed in (0, 0, 0, *range(terms)):
        free = terms - fixed
        if fixed:
            coefficients[fixed - 1] = mp.mpf(float(dtype(coefficients[fixed - 1])))
        correction = minimax(basis[:free], weights * targets - coefficients @ powers)
        coefficients = coefficients + np.array(correction) @ np.array(mixes[:free])
    rounded = [float(dtype(c)) for c in coefficients]
    return rounded, float(max(abs(weights * targets - np.array(rounded, object) @ powers)))


def main():
    lines = ['"""Polynomials, lowest power first. scripts/fit_polynomials.py writes this file."""']
    lines += ["", "from tensorweld.ir.dtype import DType"]
    for name, fit in FITS.items():
        lines += ["", f"# {fit.note}", f"{name} = {{"]
        for dtype, terms in fit.terms.items():
            coefficients, error = solve(fit, terms, np.dtype(dtype).type)
            lines.append(f"    DType.{dtype.upper()}: (  # Relative error {error:.1e}")
            lines += [f"        {c!r}," for c in coefficients] + ["    ),"]
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
