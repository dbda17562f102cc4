"""Time steps and sweeps over grids."""

import numpy as np


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])


def wave(now, before, steps):
    for _ in range(steps):
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        before[1:-1, 1:-1] = 1.2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * around
        now, before = before, now


def heat(u, steps):
    new = u.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):  # prange
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    new[i, j, k] = 0.4 * u[i, j, k] + 0.1 * (
                        around + u[i, j, k - 1] + u[i, j, k + 1]
                    )
        u, new = new, u
    return u


def yee(ez, hx, hy, source):
    for t in range(len(source)):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[5, 7] += source[t]


def gauss_seidel(u, f, sweeps):
    rows, columns = u.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])


def relax(u, tolerance):
    change, sweeps = 1.0, 0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
        change = np.abs(u - old).max()
        sweeps += 1
    return sweeps


def convolve(image, taps):
    height, width = taps.shape
    out = np.zeros((image.shape[0] - height + 1, image.shape[1] - width + 1))
    for i in range(out.shape[0]):  # prange
        for j in range(out.shape[1]):
            total = 0.0
            for p in range(height):
                for q in range(width):
                    total += image[i + p, j + q] * taps[p, q]
            out[i, j] = total
    return out


def smooth_rows(image, weight):
    out = image.copy()
    for j in range(1, image.shape[1]):
        out[:, j] = weight * out[:, j - 1] + (1 - weight) * image[:, j]
    return out


def escape_times(xs, ys, limit):
    counts = np.zeros((len(ys), len(xs)), np.int64)
    for i in range(len(ys)):  # prange
        for j in range(len(xs)):
            x, y, n = 0.0, 0.0, 0
            while n < limit and x * x + y * y <= 4.0:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                n += 1
            counts[i, j] = n
    return counts
