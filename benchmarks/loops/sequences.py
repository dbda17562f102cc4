"""Tables, recurrences and particles."""

import numpy as np


def shortest_paths(distance):
    n = len(distance)
    for k in range(n):
        for i in range(n):  # prange
            for j in range(n):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


def knapsack(weights, values, capacity):
    best = np.zeros((len(weights) + 1, capacity + 1))
    for i in range(len(weights)):
        for room in range(capacity + 1):
            if weights[i] <= room:
                best[i + 1, room] = max(best[i, room], best[i, room - weights[i]] + values[i])
            else:
                best[i + 1, room] = best[i, room]
    return best[-1, -1]


def biquad(x, b, a):
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        fed = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2]
        y[n] = fed - a[1] * y[n - 2] - a[0] * y[n - 1]
    return y


def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0xEDB88320
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF


def pendulum(angle, speed, dt, steps):
    path = np.zeros(steps)
    for t in range(steps):
        speed -= dt * (np.sin(angle) + 0.01 * speed)
        angle += dt * speed
        path[t] = angle
    return path


def attractions(position, mass):
    n = len(mass)
    pull = np.zeros((n, 3))
    for i in range(n):  # prange
        for j in range(n):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            square = dx * dx + dy * dy + dz * dz + 0.01
            strength = mass[j] / (square * np.sqrt(square))
            pull[i, 0] += strength * dx
            pull[i, 1] += strength * dy
            pull[i, 2] += strength * dz
    return pull
