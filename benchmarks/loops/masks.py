"""Work that is chosen by boolean masks."""

import numpy as np


def mandelbrot(c, limit):
    z, counts = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for _ in range(limit):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts[inside] += 1
    return counts


def k_means(centres, x, rounds):
    for _ in range(rounds):
        labels = ((x[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)
        for k in range(len(centres)):  # prange
            centres[k] = x[labels == k].sum(axis=0) / (labels == k).sum()


def binned_means(radius, values, edges):
    means = np.zeros(len(edges) - 1)
    for i in range(len(means)):  # prange
        means[i] = values[(radius >= edges[i]) & (radius < edges[i + 1])].mean()
    return means
