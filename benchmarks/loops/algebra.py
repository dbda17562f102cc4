"""Solves, factorisations and products."""

import numpy as np


def thomas(lower, diagonal, upper, right):
    n = len(right)
    c, x = np.zeros(n), np.zeros(n)
    c[0], x[0] = upper[0] / diagonal[0], right[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        x[i] = (right[i] - lower[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def back_substitute(u, b):
    x = np.zeros_like(b)
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - u[i, i + 1 :] @ x[i + 1 :]) / u[i, i]
    return x


def eliminate(a):
    n = len(a)
    for k in range(n - 1):
        for i in range(k + 1, n):  # prange
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]


def cholesky(a):
    n = len(a)
    low = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= low[i, k] * low[j, k]
            if i == j:
                low[i, j] = np.sqrt(rest)
            else:
                low[i, j] = rest / low[j, j]
    return low


def gram_schmidt(v):
    for i in range(len(v)):
        v[i] /= np.sqrt(v[i] @ v[i])
        for j in range(i + 1, len(v)):  # prange
            v[j] -= (v[i] @ v[j]) * v[i]


def rank_k_update(c, a, scale):
    for i in range(len(c)):  # prange
        for k in range(a.shape[1]):
            c[i, : i + 1] += scale * a[i, k] * a[: i + 1, k]


def multiply(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):  # prange
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def csr_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):  # prange
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y


def conjugate_gradients(a, b, tolerance):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    while size > tolerance**2:
        ap = a @ p
        step = size / (p @ ap)
        x += step * p
        r -= step * ap
        size, before = r @ r, size
        p = r + size / before * p
    return x
