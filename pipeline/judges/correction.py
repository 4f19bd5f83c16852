"""Where a judge is likely wrong, and what people's votes on a few pairs say about its other labels.

Both are logistic regressions on the responses' words and lengths, so they need no language model.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logit

WORD = re.compile(r"[\u3040-\u9fff]|\w+|[^\w\s]")  # Chinese and Japanese have no spaces, so each character is one
FOLDS = 5
SUREST = 0.95  # no judge is believed beyond this
SAMPLE_SHARE = 0.25  # of the items that people get, this many are drawn at random
SMALLEST_SAMPLE = 10  # items, on which a correction must prove itself


def text_features(texts: Sequence[str]) -> sparse.csr_array:
    """[texts, F]: the log of the length, and which words occur, scaled to a norm of 1."""
    vocabulary = {"": 0}
    starts, columns, values = [0], [], []
    for text in texts:
        words = sorted(set(WORD.findall(text.casefold())))
        columns += [0, *(vocabulary.setdefault(word, len(vocabulary)) for word in words)]
        values += [math.log1p(len(text)), *(len(words) ** -0.5 for _ in words)]
        starts.append(len(columns))
    return sparse.csr_array((values, columns, starts), shape=(len(texts), len(vocabulary)))


def fit(features: sparse.csr_array, shares: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """The weights [F] for features [pairs, F], under a standard normal prior. `offsets` are added to the log-odds."""
    transposed = features.T

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        leads = features @ weights + offsets
        value = (np.logaddexp(0, leads) - shares * leads).sum() + weights @ weights / 2
        return value, transposed @ (expit(leads) - shares) + weights

    return np.asarray(minimize(loss, np.zeros(features.shape[1]), method="L-BFGS-B", jac=True, tol=1e-7).x)


@dataclass(frozen=True)
class JudgedPairs:
    """Each array has an entry for each pair of responses."""

    features: sparse.csr_array  # the first response's less the second's
    items: np.ndarray  # pairs of one item have one number
    shares: np.ndarray  # what the judge gave the first response
    chances: np.ndarray  # its probability that the first is the better

    @cached_property
    def own_leads(self) -> np.ndarray:
        return np.asarray(logit(self.chances.clip(1 - SUREST, SUREST)))

    def unseen_leads(
        self, features: sparse.csr_array, shares: np.ndarray, offsets: np.ndarray, known: np.ndarray
    ) -> np.ndarray:
        """Each pair's log-odds, by a fit to the `known` pairs of other items."""
        leads, folds = offsets.copy(), self.items % FOLDS
        for fold in range(FOLDS):
            seen, unseen = np.flatnonzero(known & (folds != fold)), np.flatnonzero(folds == fold)
            leads[unseen] += features[unseen] @ fit(features[seen], shares[seen], offsets[seen])
        return leads

    @cached_property
    def usual_leads(self) -> np.ndarray:
        """What the judge's labels of the other items say about each pair (RLTHF, arXiv 2502.13417)."""
        count = len(self.shares)
        return self.unseen_leads(self.features, self.shares, np.zeros(count), np.ones(count, bool))

    def suspicion(self) -> np.ndarray:
        """Higher where the judge is more likely wrong."""
        return np.asarray(expit(-np.sign(self.shares - 0.5) * (self.own_leads + self.usual_leads)))

    def corrected(self, votes: np.ndarray, in_sample: np.ndarray) -> np.ndarray | None:
        """The share that people would give each pair. `votes` are theirs, and NaN where they gave none.

        None unless that foretells their votes on the random sample better than the judge's labels do.
        """
        known = ~np.isnan(votes)
        checked = known & in_sample
        if len(set(self.items[checked])) < SMALLEST_SAMPLE:
            return None
        said = np.column_stack([2 * self.shares - 1, self.own_leads, self.usual_leads])
        features = sparse.hstack([sparse.csr_array(said), sparse.csr_array(self.features)], format="csr")
        foretold = expit(self.unseen_leads(features, votes, self.own_leads, known))
        if np.mean((foretold - votes)[checked] ** 2) >= np.mean((self.shares - votes)[checked] ** 2):
            return None
        weights = fit(features[np.flatnonzero(known)], votes[known], self.own_leads[known])
        return np.asarray(expit(features @ weights + self.own_leads))


def choose(random_order: Sequence[int], by_priority: Sequence[int], count: int) -> tuple[set[int], set[int]]:
    """`count` items for people: the random sample, and the suspects."""
    sample = set(random_order[: math.ceil(SAMPLE_SHARE * count)])
    return sample, set([item for item in by_priority if item not in sample][: count - len(sample)])
