"""Estimates against hand-worked values, and intervals against simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from pipeline.episodes.repetition import repetition
from pipeline.statistics.estimates import calibration, difference, length_controlled, proportion

RUNS = 400
# What a judge adds to the log-odds of a win, given the two lengths.
LIKINGS = {
    "ratio": lambda lengths, baseline_lengths: 3 * np.log(lengths / baseline_lengths),
    "characters": lambda lengths, baseline_lengths: (lengths - baseline_lengths) / 80,
    "saturating": lambda lengths, baseline_lengths: 2 * np.tanh(8 * np.log(lengths / baseline_lengths)),
    "any lead": lambda lengths, baseline_lengths: 1.4 * np.sign(lengths - baseline_lengths),
    "brevity": lambda lengths, baseline_lengths: -2 * np.log(lengths / baseline_lengths),
    "none": lambda lengths, baseline_lengths: 0 * lengths,
}


def contests(prompts, stretch=0.0, liking="none", merit=0.0, identical=0.0, runs=RUNS):
    """Shares and lengths. Answers are e**stretch times as long, and at 1 the model is the longer 98 times in 100."""
    random = np.random.default_rng(0)
    for _ in range(runs):
        typical = random.normal(5.5, 0.5, prompts)
        lengths, baseline_lengths = (np.round(np.exp(random.normal(typical + shift, 0.35))) for shift in (stretch, 0))
        wins = random.random(prompts) < expit(merit + LIKINGS[liking](lengths, baseline_lengths))
        same = random.random(prompts) < identical
        yield np.where(same, 0.5, wins), np.where(same, baseline_lengths, lengths), baseline_lengths


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


def assert_covers(estimates, truth):
    """Coverage must reach the level that exact 95% intervals would reach in 999 of 1,000 such simulations."""
    assert coverage(estimates, truth) >= stats.binom.ppf(0.001, len(estimates), 0.95) / len(estimates)


def test_wins_and_losses_get_agresti_and_coulls_interval():
    rate = proportion([1] * 14 + [0] * 2)  # 16 of 20 once padded: 0.8, give or take 1.96 * sqrt(0.16 / 20)
    assert (rate.value, rate.low, rate.high, rate.count) == pytest.approx((0.875, 0.624695, 0.975305, 16), abs=1e-6)
    assert str(rate) == "87.5% (95% interval 62.5% to 97.5%)"


@pytest.mark.parametrize("prompts", [10, 40, 500])
def test_exact_coverage_of_a_win_rate(prompts):
    rates = [proportion([1] * wins + [0] * (prompts - wins)) for wins in range(prompts + 1)]
    covered = [
        stats.binom.pmf(range(prompts + 1), prompts, truth) @ [rate.low <= truth <= rate.high for rate in rates]
        for truth in np.linspace(0.01, 0.99, 99)
    ]
    assert 0.95 <= np.mean(covered) <= 0.97
    assert min(covered) > 0.92


@pytest.mark.parametrize("prompts", [20, 300])
@pytest.mark.parametrize("chances", [(0.3, 0.3, 0.4), (0.02, 0.68, 0.3), (0.03, 0.94, 0.03), (0.05, 0.05, 0.9)])
def test_intervals_cover_with_ties(prompts, chances):
    draws = np.random.default_rng(0).choice([0, 0.5, 1], (2000, prompts), p=chances)
    estimates, truth = [proportion(shares) for shares in draws], chances[1] / 2 + chances[2]
    assert_covers(estimates, truth)
    assert prompts < 300 or coverage(estimates, truth) < 0.975


@pytest.mark.parametrize("prompts", [30, 400])
@pytest.mark.parametrize("lead", [0, 0.07])
def test_paired_intervals_cover_and_use_the_pairing(prompts, lead):
    random = np.random.default_rng(0)
    ease = random.random((2000, prompts))
    first, second = (
        np.where(random.random(ease.shape) < 0.8, ease, random.random(ease.shape)) < rate
        for rate in (0.63 + lead, 0.63)
    )
    estimates = [difference(a * 1.0, b * 1.0) for a, b in zip(first, second, strict=True)]
    assert_covers(estimates, lead)
    unpaired = 2 * 1.96 * np.sqrt(2 * 0.63 * 0.37 / prompts)
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < 0.85 * unpaired


@pytest.mark.parametrize("liking", ["ratio", "characters", "saturating", "any lead", "brevity"])
@pytest.mark.parametrize(("prompts", "stretch"), [(60, 0.4), (500, 0.4), (500, 1)])
def test_filler_wins_nothing_once_length_is_controlled(liking, prompts, stretch):
    runs = list(contests(prompts, stretch, liking))
    assert abs(np.mean([shares for shares, _, _ in runs]) - 0.5) > 0.15
    estimates = [estimate for run in runs if (estimate := length_controlled(*run))]
    assert len(estimates) > 0.95 * RUNS
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.5, abs=0.015)
    assert_covers(estimates, 0.5)


def test_no_bias_shows_in_a_large_sample():
    assert_covers([length_controlled(*run) for run in contests(4000, 0.6, "characters", runs=150)], 0.5)


def test_a_judge_that_only_counts_length_gives_exactly_a_draw():
    for _, lengths, baseline_lengths in contests(500, 1, runs=5):
        shares = (np.sign(lengths - baseline_lengths) + 1) / 2
        assert shares.mean() > 0.95
        assert length_controlled(shares, lengths, baseline_lengths).value == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("prompts", "stretch", "identical"), [(60, 0, 0), (60, 0.4, 0.5), (500, 0.4, 0), (500, 0.4, 0.5), (500, 1, 0.3)]
)
@pytest.mark.parametrize("merit", [1, 2.5])
def test_a_real_lead_survives_the_control(prompts, stretch, identical, merit):
    truth = 0.5 + (1 - identical) * (expit(merit) - 0.5)
    estimates = [
        estimate
        for run in contests(prompts, stretch, "none", merit, identical)
        if (estimate := length_controlled(*run))
    ]
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth, abs=0.015)
    assert_covers(estimates, truth)


def test_merit_and_length_together_give_the_rate_of_the_balanced_population():
    # Gaps are normal with mean m and variance v, so the chance of the longer side is expit(2 m gap / v).
    gap, variance = np.linspace(0, 4, 4001), 2 * 0.35**2
    density = stats.norm.pdf(gap, -0.4, np.sqrt(variance)) * expit(2 * 0.4 * gap / variance)
    truth = np.average((expit(1 + 3 * gap) + expit(1 - 3 * gap)) / 2, weights=density)
    assert_covers([length_controlled(*run) for run in contests(500, 0.4, "ratio", merit=1)], truth)


def test_a_better_model_that_is_nearly_always_longer_is_still_found_better():
    estimates = [length_controlled(*run) for run in contests(500, 1, "ratio", merit=2, runs=100)]
    assert np.mean([bool(estimate) and estimate.low > 0.5 for estimate in estimates]) > 0.9


def test_equal_lengths_cost_nothing():
    for run in contests(500, merit=1, runs=5):
        plain, controlled = proportion(run[0]), length_controlled(*run)
        assert (controlled.low, controlled.high) == pytest.approx((plain.low, plain.high), abs=0.01)
    assert vars(length_controlled([1, 0, 1], [5, 6, 7], [5, 6, 7])) == vars(proportion([1, 0, 1]))


@pytest.mark.parametrize(
    ("shares", "lengths"),
    [
        ([1] * 50, [*range(101, 151)]),
        ([1] * 20 + [0.5] * 30, [150] * 20 + [100] * 30),  # identical answers say nothing of the others
        ([1] * 45 + [0, 1, 0, 1, 1], [*range(300, 345), 95, 96, 97, 98, 99]),  # long and short gaps do not overlap
        ([1], [0]),
    ],
)
def test_without_overlap_there_is_no_estimate(shares, lengths):
    assert length_controlled(shares, lengths, [100] * len(lengths)) is None


def test_swapping_the_models_mirrors_the_estimate():
    for shares, lengths, baseline_lengths in contests(200, 0.5, "ratio", merit=1, identical=0.2, runs=5):
        one, other = (
            length_controlled(shares, lengths, baseline_lengths),
            length_controlled(1 - shares, baseline_lengths, lengths),
        )
        assert (one.value, one.low, one.high) == pytest.approx((1 - other.value, 1 - other.high, 1 - other.low))


def test_calibration_by_hand():
    error, bins = calibration([0.52, 0.58, 0.9, 0.95, 1.0], [1, 0, 1, 1, 0])
    assert error == pytest.approx((2 * 0.05 + 3 * (0.95 - 2 / 3)) / 5)
    assert [row["count"] for row in bins] == [2, 3]


@pytest.mark.parametrize(("text", "share"), [("", 0), ("a b c d e", 0), ("a b c d a b c d", 1 / 5), ("a " * 13, 0.9)])
def test_repetition_by_hand(text, share):
    assert repetition(text) == pytest.approx(share)
