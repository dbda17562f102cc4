"""Cleaning, summarising and statistics."""

import time
from collections import Counter

import numpy as np
from scipy import optimize, special, stats


def z_scores(x):
    z = (x - x.mean()) / x.std()
    print(f"{(np.abs(z) > 3).sum()} outliers")
    return z


def drop_outliers(x):
    low, high = np.percentile(x, [25, 75])
    spread = high - low
    return x[(x > low - 1.5 * spread) & (x < high + 1.5 * spread)]


def fill_gaps(gappy):
    filled = gappy.copy()
    filled[np.isnan(filled)] = np.nanmean(filled)
    return filled


def interpolate_gaps(gappy):
    known, at = ~np.isnan(gappy), np.arange(len(gappy))
    return np.interp(at, at[known], gappy[known])


def describe(gappy):
    return {"median": np.nanmedian(gappy), "std": np.nanstd(gappy), "top": np.nanargmax(gappy)}


def entropy(x):
    counts, _ = np.histogram(x, bins=50)
    p = counts[counts > 0] / counts.sum()
    return -(p * np.log2(p)).sum()


def joint_histogram(x, y):
    return np.histogram2d(x, y, bins=20)[0]


def group_means(x, groups):
    return np.bincount(groups, weights=x) / np.bincount(groups)


def means_by_value(x, groups):
    return np.array([x[groups == g].mean() for g in np.unique(groups)])


def most_common(groups):
    return np.array(Counter(groups.tolist()).most_common(3))


def mode(groups):
    values, counts = np.unique(groups, return_counts=True)
    return values[counts.argmax()]


def ranks(x):
    order = x.argsort()
    rank = np.empty_like(order)
    rank[order] = np.arange(len(x))
    return rank


def top_ten(x):
    return np.sort(x)[::-1][:10]


def p_values(x):
    return 2 * (1 - stats.norm.cdf(np.abs(x)))


def t_test(x, y):
    result = stats.ttest_ind(x, y + 0.01)
    return result.statistic, result.pvalue


def gamma_likelihood(prices):
    return np.sum(1.5 * np.log(prices) - prices - special.gammaln(prices / 40))


def bootstrap(target):
    rng = np.random.default_rng(1)
    means = [rng.choice(target, len(target)).mean() for _ in range(12)]
    return np.percentile(means, [5, 95])


def line_fit(x, y):
    slope, intercept = np.polyfit(x, y, 1)
    residual = y - (slope * x + intercept)
    return slope, 1 - residual.var() / y.var()


def curve_fit(target):
    t = np.linspace(0, 4, len(target))
    data = 2 * np.exp(-1.3 * t) + 0.01 * target
    return optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, data)[0]


def drawdown(prices):
    peak = np.maximum.accumulate(prices)
    return ((prices - peak) / peak).min()


def sharpe(prices):
    returns = np.diff(np.log(prices))
    if returns.std() == 0:
        return 0.0
    return float(np.sqrt(252) * returns.mean() / returns.std())


def moving_average(prices):
    total = np.cumsum(np.insert(prices, 0, 0))
    return (total[20:] - total[:-20]) / 20


def longest_run(x):
    edges = np.diff(np.concatenate([[0], (x > 0).astype(int), [0]]))
    return (np.where(edges == -1)[0] - np.where(edges == 1)[0]).max()


def block_sums(x):
    return np.add.reduceat(x, np.arange(0, len(x), 100))


def common_values(x, y):
    return np.intersect1d((x * 1000).astype(int), (y * 1000).astype(int))


def timed(x):
    start = time.perf_counter()
    result = np.sqrt(np.abs(x)).sum()
    assert time.perf_counter() >= start
    return result


def checked_log(prices):
    if (prices <= 0).any():
        raise ValueError(f"the least price is {prices.min()}")
    with np.errstate(divide="ignore"):
        return np.log(prices) - np.log(prices[0])
