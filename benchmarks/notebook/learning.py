"""Models fitted by hand, and geometry."""

import numpy as np
from scipy.spatial import distance


def standardise(table):
    std = table.std(axis=0)
    std[std == 0] = 1
    return (table - table.mean(axis=0)) / std


def leaky(x):
    y = x.copy()
    y[y < 0] *= 0.1
    return y


def ridge(table, target):
    gram = table.T @ table + 0.1 * np.eye(table.shape[1])
    return np.linalg.solve(gram, table.T @ target)


def least_squares(table, target):
    design = np.column_stack([np.ones(len(table)), table])
    weights, *_ = np.linalg.lstsq(design, target, rcond=None)
    return weights


def principal_variances(table):
    values = np.linalg.eigvalsh(np.cov(table, rowvar=False))[::-1]
    return np.cumsum(values) / values.sum()


def logistic_regression(table, target):
    weights, truth, history = np.zeros(table.shape[1]), target > 0, []
    for epoch in range(12):
        p = 1 / (1 + np.exp(-table @ weights))
        loss = -np.mean(truth * np.log(p) + (1 - truth) * np.log(1 - p))
        weights -= 0.5 * table.T @ (p - truth) / len(table)
        history.append(loss)
        if epoch % 5 == 0:
            print(f"epoch {epoch}: {loss:.3f}")
    return weights, np.array(history)


def minibatches(table, target):
    np.random.seed(0)
    weights, order = np.zeros(table.shape[1]), np.random.permutation(len(table))
    for start in range(0, len(table), 64):
        batch = order[start : start + 64]
        weights -= 0.01 * table[batch].T @ (table[batch] @ weights - target[batch]) / len(batch)
    return weights


def dropout(x):
    keep = np.random.default_rng(3).random(x.shape) > 0.2
    return x * keep / 0.8


def k_means(table):
    centres = table[:4].copy()
    for _ in range(3):
        labels = ((table[:, None] - centres) ** 2).sum(2).argmin(1)
        centres = np.array([table[labels == k].mean(0) for k in range(4)])
    return centres


def class_statistics(table, labels):
    found = {}
    for label in np.unique(labels):
        rows = table[labels == label]
        found[f"class {label}"] = rows.mean(0) / rows.std(0)
    return found


def cross_entropy(table, labels):
    shifted = table - table.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return -log_p[range(len(labels)), labels].mean()


def one_hot(labels):
    return np.eye(labels.max() + 1)[labels]


def confusion(table, labels):
    counts = np.zeros((5, 5), int)
    for truth, guess in zip(labels, table[:, :5].argmax(1), strict=True):
        counts[truth, guess] += 1
    return counts


def area_under_curve(x, y):
    hits = (y > 0)[np.argsort(-x)]
    return np.trapezoid(np.cumsum(hits) / hits.sum(), np.cumsum(~hits) / (~hits).sum())


def nearest_neighbours(points):
    d = np.sqrt(((points[:, None] - points[None]) ** 2).sum(-1))
    np.fill_diagonal(d, np.inf)
    return np.argsort(d, axis=1)[:, :3]


def kernel_matrix(points):
    return np.exp(-(distance.cdist(points, points) ** 2) / 0.5).mean(1)


def pair_energy(points):
    i, j = np.triu_indices(len(points), 1)
    r = np.linalg.norm(points[i] - points[j], axis=1) + 0.9
    return np.sum(r**-12 - r**-6)


def mahalanobis(table):
    centred = table - table.mean(0)
    return np.sqrt(np.einsum("ij,jk,ik->i", centred, np.linalg.inv(np.cov(table.T)), centred))


def power_iteration(matrix):
    a, v = np.abs(matrix), np.ones(len(matrix))
    for _ in range(200):
        w = a @ v
        w /= np.linalg.norm(w)
        if np.allclose(v, w, rtol=1e-12, atol=0):
            break
        v = w
    return v


def gaussian_process(matrix):
    low = np.linalg.cholesky(matrix @ matrix.T)
    return np.log(np.diag(low)).sum(), np.linalg.solve(low, matrix[0])


def metropolis(steps):
    rng, position, chain = np.random.default_rng(0), 0.0, []
    for _ in range(steps // 5):
        proposal = position + rng.normal()
        if rng.random() < np.exp((position**2 - proposal**2) / 2):
            position = proposal
        chain.append(position)
    return np.array(chain)


def estimate_pi(x, y):
    inside = np.tanh(x) ** 2 + np.tanh(y) ** 2 < 1
    return 4 * inside.sum() / len(x)
