"""Other array functions, at sizes that fit no vector."""

import numpy as np

from benchmarks.array_engines import array_row
from benchmarks.workload import Group


def adam_step(weights, gradient, momentum, deviation):
    first = 0.9 * momentum + 0.1 * gradient
    second = 0.999 * deviation * deviation + 0.001 * gradient * gradient
    return weights - 0.001 * first / (np.sqrt(second) + 1e-8)


def log_softmax(x):
    shifted = x - np.max(x, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def standardise_columns(x):
    centred = x - x.mean(axis=0)
    return centred / np.sqrt((centred * centred).mean(axis=0))


def cosine_of_rows(x, y):
    return (x * y).sum(axis=-1) / np.sqrt((x * x).sum(axis=-1) * (y * y).sum(axis=-1))


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def gaussian_kernel(x, y):
    distances = (x * x).sum(axis=-1)[:, None] + (y * y).sum(axis=-1) - 2 * (x @ y.T)
    return np.exp(-0.5 * distances)


def two_layers(x, w1, b1, w2, b2):
    return np.tanh(np.maximum(x @ w1 + b1, 0) @ w2 + b2)


def group_norm(x):
    groups = x.reshape(5, 6, -1)
    centred = groups - groups.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def kernel_density(samples, grid):
    return np.exp(-0.5 * (grid[:, None] - samples) ** 2).mean(axis=-1)


def scale_columns(x):
    low = np.min(x, axis=0)
    return (x - low) / (np.max(x, axis=0) - low)


def haversine(north, east, other_north, other_east):
    across = np.cos(north) * np.cos(other_north) * np.sin((other_east - east) / 2) ** 2
    return 2 * np.arcsin(np.sqrt(np.sin((other_north - north) / 2) ** 2 + across))


def logistic_gradient(x, w, y):
    return x.T @ (1 / (1 + np.exp(-(x @ w))) - y)


def huber_loss(predicted, wanted):
    error = np.abs(predicted - wanted)
    return np.where(error < 1, 0.5 * error * error, error - 0.5).mean(axis=-1)


def gravity(positions, masses):
    apart = positions[None, :, :] - positions[:, None, :]
    cubes = ((apart * apart).sum(axis=-1) + 0.01) ** 1.5
    return (apart * (masses / cubes)[:, :, None]).sum(axis=1)


def correlations(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    unit = centred / np.sqrt((centred * centred).sum(axis=-1, keepdims=True))
    return unit @ unit.T


def lstm_cell(gates, cell):
    enter, forget, leave = (1 / (1 + np.exp(-gates[:, n])) for n in range(3))
    return leave * np.tanh(forget * cell + enter * np.tanh(gates[:, 3]))


def edge_strength(u):
    down, across = u[:-2] + 2 * u[1:-1] + u[2:], u[:, :-2] + 2 * u[:, 1:-1] + u[:, 2:]
    return np.sqrt((down[:, 2:] - down[:, :-2]) ** 2 + (across[2:] - across[:-2]) ** 2)


def mixture_likelihood(x, means, log_scales):
    scaled = (x[:, None, :] - means) * np.exp(-log_scales)
    return np.log(np.exp((-0.5 * scaled * scaled - log_scales).sum(axis=-1)).sum(axis=-1))


GROUP = Group(
    "Other array functions at odd sizes",
    [
        array_row("Adam step 1531x1013", adam_step, *[(1531, 1013)] * 4),
        array_row("log softmax 3001x997", log_softmax, (3001, 997)),
        array_row("standardise columns 5003x411", standardise_columns, (5003, 411)),
        array_row("cosine of rows 30011x75", cosine_of_rows, *[(30011, 75)] * 2),
        array_row("five-point Laplacian 1501x1303", laplacian, (1501, 1303)),
        array_row(
            "Gaussian kernel 1203x67x1501",
            gaussian_kernel,
            *[(1203, 67), (1501, 67)],
            flops=2 * 1203 * 67 * 1501,
            spread=0.2,
        ),
        array_row(
            "two layers 333x301x1021x203",
            two_layers,
            *[(333, 301), (301, 1021), (1021,), (1021, 203), (203,)],
            flops=2 * 333 * 1021 * (301 + 203),
            spread=0.1,
        ),
        array_row("group norm 5x66x57x59", group_norm, (5, 66, 57, 59)),
        array_row("kernel density 5003x1009", kernel_density, (5003,), (1009,), work=None),
        array_row("columns scaled to 0..1 3001x1003", scale_columns, (3001, 1003)),
        array_row("haversine 500009", haversine, *[(500009,)] * 4, spread=0.2),
        array_row(
            "logistic gradient 20011x131",
            logistic_gradient,
            *[(20011, 131), (131,), (20011,)],
            spread=0.3,
        ),
        array_row("Huber loss 2503x851", huber_loss, *[(2503, 851)] * 2),
        array_row("gravity 1301x3", gravity, (1301, 3), (1301,), work=None),
        array_row("correlations 701x445", correlations, (701, 445), flops=2 * 701 * 701 * 445),
        array_row("LSTM cell 1021x4x333", lstm_cell, (1021, 4, 333), (1021, 333)),
        array_row("edge strength 1083x1921", edge_strength, (1083, 1921)),
        array_row(
            "mixture likelihood 9001x21x13",
            mixture_likelihood,
            *[(9001, 13), (21, 13), (21, 13)],
            spread=0.3,
            work=None,
        ),
    ],
    target=1.3,
)
