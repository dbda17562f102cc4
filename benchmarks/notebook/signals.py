"""Signals, images and simulations."""

import math

import numpy as np
from scipy import integrate, ndimage, signal


def dominant_frequency(x):
    power = np.abs(np.fft.rfft(x * np.hanning(len(x)))) ** 2
    return np.fft.rfftfreq(len(x), 0.01)[power.argmax()]


def band_pass(x):
    spectrum, frequencies = np.fft.fft(x), np.fft.fftfreq(len(x))
    spectrum[np.abs(frequencies) > 0.1] = 0
    return np.fft.ifft(spectrum).real


def butterworth(x):
    b, a = signal.butter(4, 0.2)
    return signal.filtfilt(b, a, x - x.mean())


def peaks(x):
    smooth = np.convolve(x, np.ones(9) / 9, mode="same")
    return signal.find_peaks(smooth, height=0.5)[0]


def zero_crossings(x):
    return np.nonzero(np.diff(np.sign(x)))[0]


def phase(x, y):
    return np.unwrap(np.angle(x + 1j * y))


def exponential_average(target):
    out = [target[0]]
    for value in target[1:]:
        out.append(0.9 * out[-1] + 0.1 * value)
    return np.array(out)


def autocorrelation(x):
    x = x - x.mean()
    return np.array([np.dot(x[:-lag], x[lag:]) for lag in range(1, 15)]) / np.dot(x, x)


def grey(photo):
    return (photo @ [0.299, 0.587, 0.114] + 0.0001).astype(np.uint8)


def equalise(photo):
    counts = np.bincount(photo.ravel(), minlength=256).cumsum()
    return (255 * counts / counts[-1]).astype(np.uint8)[photo]


def red_pixels(photo):
    out = photo.copy()
    out[(photo[..., 0] > 200) & (photo[..., 1] < 80)] = [255, 0, 0]
    return out


def edges(image):
    dy, dx = np.gradient(ndimage.gaussian_filter(image, 2))
    return np.hypot(dx, dy)


def count_blobs(image):
    labelled, count = ndimage.label(image > 0.7)
    return count, np.bincount(labelled.ravel())[1:].max()


def crop_to_content(image):
    rows, columns = np.where(image > 0.99)
    return image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] * 2


def radial_profile(image):
    y, x = np.indices(image.shape)
    r = np.hypot(x - x.mean(), y - y.mean()).astype(int)
    return np.bincount(r.ravel(), image.ravel()) / np.maximum(np.bincount(r.ravel()), 1)


def game_of_life(image):
    board = image > 0.5
    for _ in range(4):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        around = sum(np.roll(board, shift, (0, 1)).astype(int) for shift in shifts)
        board = (around == 3) | (board & (around == 2))
    return board


def random_walks(steps):
    np.random.seed(1)
    walks = np.random.choice([-1, 1], size=(steps, 20)).cumsum(axis=0)
    return (walks**2).mean(axis=1)


def epidemic(steps):
    s, i, curve = 0.99, 0.01, np.empty(steps)
    for t in range(steps):
        new = 0.3 * s * i * 0.001
        s, i = s - new, i + new - 0.0001 * i
        curve[t] = i
    return curve


def oscillator(steps):
    t = np.linspace(0, 20, steps)
    return integrate.odeint(lambda y, _: [y[1], -math.sin(y[0])], [1.0, 0.0], t)[:, 0]


def sieve(steps):
    is_prime = np.ones(20 * steps, bool)
    is_prime[:2] = False
    for n in range(2, int(math.sqrt(20 * steps)) + 1):
        if is_prime[n]:
            is_prime[n * n :: n] = False
    return np.flatnonzero(is_prime)
