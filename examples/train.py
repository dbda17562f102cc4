"""Train a small network to tell three made-up spirals apart.

The gradient and the update are one jitted function, so they compile as one plan. After 400 steps
the cross-entropy is below 0.05, from 1.1 at the start.
"""

from itertools import pairwise

import numpy as np

import tensorweld as tw

CLASSES = 3
TARGET_LOSS = 0.05


def spirals(rng, count=600):
    labels = rng.integers(CLASSES, size=count)
    radius = rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.15, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype(np.float32), labels


def initial_layers(rng, widths=(2, 48, 48, CLASSES)):
    return [
        {
            "weight": rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32),
            "bias": np.zeros(outputs, np.float32),
        }
        for inputs, outputs in pairwise(widths)
    ]


def predict(layers, x):
    *hidden, last = layers
    for layer in hidden:
        x = tw.nn.gelu(x @ layer["weight"] + layer["bias"])
    return x @ last["weight"] + last["bias"]


def loss(layers, x, labels):
    log_probabilities = tw.nn.log_softmax(predict(layers, x))
    return -np.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def combine(function, *trees):
    return [
        {name: function(*(layer[name] for layer in layers)) for name in layers[0]}
        for layers in zip(*trees, strict=True)
    ]


@tw.jit
def step(layers, velocity, x, labels, rate):
    value, gradient = tw.value_and_grad(loss)(layers, x, labels)
    velocity = combine(lambda v, g: 0.9 * v + g, velocity, gradient)
    return value, combine(lambda p, v: p - rate * v, layers, velocity), velocity


def train(steps=400):
    rng = np.random.default_rng(0)
    x, labels = spirals(rng)
    layers = initial_layers(rng)
    velocity = combine(np.zeros_like, layers)
    for count in range(steps):
        rate = 0.2 * (1 - count / steps)  # A new rate is a new value, not a new compilation.
        value, layers, velocity = step(layers, velocity, x, labels, rate)
        if count % 100 == 0:
            print(f"step {count:3}: loss {value:.4f}")
    accuracy = np.mean(tw.jit(predict)(layers, x).argmax(axis=1) == labels)
    print(f"step {steps}: loss {value:.4f}, accuracy {accuracy:.1%}")
    return value


if __name__ == "__main__":
    if train() > TARGET_LOSS:
        raise SystemExit(f"The loss did not reach {TARGET_LOSS}.")
