"""Estimates over prompts, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Z = 1.959964
LENGTH_BANDS = 8


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    count: int  # prompts

    def __str__(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


def bounded(mean: float, variance: float, size: float, count: int) -> Estimate:
    """A normal interval for a mean of values from 0 to 1, after adding two zeros and two ones.

    For wins and losses this is Agresti and Coull's interval. The additions keep it honest for small or one-sided
    samples, where the sample's own variance may be 0.
    """
    centre = (size * mean + 2) / (size + 4)
    squares = size * (variance + (mean - centre) ** 2) + 2 * centre**2 + 2 * (1 - centre) ** 2
    half = Z * math.sqrt(squares) / (size + 4)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)), count)


def proportion(shares: Sequence[float]) -> Estimate:
    """The mean of one share for each prompt: 1 a win, 0 a loss, and anything between."""
    return bounded(float(np.mean(shares)), float(np.var(shares)), len(shares), len(shares))


def difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The mean of first minus second, paired by prompt."""
    half = proportion(((np.asarray(first) - second + 1) / 2).tolist())
    return Estimate(2 * half.value - 1, 2 * half.low - 1, 2 * half.high - 1, half.count)


def length_controlled(shares: Sequence[float], ours: Sequence[float], theirs: Sequence[float]) -> Estimate | None:
    """The win rate if the model were as often shorter as longer, and by the same amounts.

    Prompts are banded by how far the two lengths differ. Within a band, those where the model is longer weigh as
    much as those where it is shorter, so whatever a judge gives for length cancels, with no model of the judge.
    None if the model is always on one side.
    """
    wins, gaps = np.asarray(shares), np.log1p(ours) - np.log1p(theirs)
    longer, shorter = gaps > 0, gaps < 0
    weights = (gaps == 0).astype(float)
    cells = [gaps == 0]
    if longer.any() and shorter.any():
        # The bands follow the rarer side, and end where it ends.
        rare = np.abs(gaps[longer if longer.sum() < shorter.sum() else shorter])
        count = int(np.clip(len(rare) // 4, 1, LENGTH_BANDS))
        bands = np.searchsorted(np.quantile(rare, np.linspace(0, 1, count + 1)[1:]), np.abs(gaps))
        for band in range(count):
            sides = [side & (bands == band) for side in (longer, shorter)]
            sizes = [int(side.sum()) for side in sides]
            for side, size in zip(sides, sizes, strict=True) if all(sizes) else ():
                weights[side] = 2 * sizes[0] * sizes[1] / sum(sizes) / size
                cells.append(side)
    if not weights.any():
        return None
    weights /= weights.sum()
    mean, used = float(weights @ wins), [wins[cell] for cell in cells if cell.sum() > 1]
    freedom = sum(len(cell) - 1 for cell in used)
    variance = sum(float(cell.var()) * len(cell) for cell in used) / freedom if freedom else 0.25
    return bounded(min(1.0, mean), variance, 1 / float(weights @ weights), int((weights > 0).sum()))


def calibration(confidences: Sequence[float], hits: Sequence[float]) -> tuple[float, list[dict[str, float]]]:
    """The mean gap between confidence (0.5 to 1) and accuracy, and the five bins that it is measured in."""
    said, right = np.asarray(confidences), np.asarray(hits)
    bins = np.digitize(said, [0.6, 0.7, 0.8, 0.9])
    rows = [
        {"confidence": float(said[own].mean()), "accuracy": float(right[own].mean()), "count": int(own.sum())}
        for own in (bins == index for index in range(5))
        if own.any()
    ]
    return sum(row["count"] * abs(row["confidence"] - row["accuracy"]) for row in rows) / len(said), rows


def repetition(text: str) -> float:
    """The share of a text's runs of four words that have occurred in it before."""
    words = text.split()
    runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
