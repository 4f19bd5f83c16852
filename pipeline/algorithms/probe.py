"""Bradley-Terry on fixed features: a convex fit, whose ridge penalty is chosen by cross-validation."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from pipeline.algorithms.losses import Groups

FOLDS = 5
PENALTIES = 10 ** np.arange(5, -2.5, -0.5)  # on standardised features, against a loss that is summed over prompts


def fit(features: Sequence[np.ndarray], groups: Groups, offsets: Sequence[float] = ()) -> tuple[np.ndarray, float]:
    """features holds [responses, H] for each group, and `offsets` a fixed part of each response's score.

    Returns the head's weights [H] and the penalty.
    """
    inputs = np.concatenate([states - states.mean(0) for states in features]).astype(
        np.float64
    )  # only differences count
    deviation = inputs.std(0)
    deviation += 0.05 * np.median(deviation) + 1e-12
    inputs /= deviation
    fixed = np.array(offsets or 0.0)
    starts = accumulate(map(len, features), initial=0)
    table = [
        (start + i, start + j, place % FOLDS, share, 1 / len(votes))
        for place, (start, votes) in enumerate(zip(starts, groups, strict=False))
        for i, j, share in votes
    ]
    first, second, folds, shares, counts = map(np.array, zip(*table, strict=True))

    def loss(weights: np.ndarray, counts: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        scores = inputs @ weights + fixed
        leads = scores[first] - scores[second]
        errors = counts * (expit(leads) - shares)
        slopes = np.bincount(first, errors, len(inputs)) - np.bincount(second, errors, len(inputs))
        value = counts @ (np.logaddexp(0, leads) - shares * leads) + penalty / 2 * weights @ weights
        return value, slopes @ inputs + penalty * weights

    def solve(start: np.ndarray, counts: np.ndarray, penalty: float, tolerance: float = 1e-6) -> np.ndarray:
        return np.asarray(minimize(loss, start, (counts, penalty), "L-BFGS-B", jac=True, tol=tolerance).x)

    fits, best, chosen = [np.zeros(inputs.shape[1])] * min(FOLDS, len(groups)), np.inf, PENALTIES[0]
    for penalty in PENALTIES:
        fits = [solve(start, counts * (folds != fold), penalty) for fold, start in enumerate(fits)]
        error = sum(loss(weights, counts * (folds == fold), 0)[0] for fold, weights in enumerate(fits))
        if error < best:
            best, chosen = error, penalty
        elif penalty < chosen / 5:
            break
    return solve(fits[0], counts, chosen, 1e-13) / deviation, float(chosen)
