"""The rules by which a run is planned, and by which a model is called better or unhealthy."""

import math

import numpy as np
import pytest
from scipy.stats import ttest_rel

from pipeline.algorithms.kl_control import KlController, share_to_keep
from pipeline.methods import METHODS
from pipeline.methods.dpo import DpoSettings
from pipeline.statistics.evidence import surely_better
from pipeline.training import defaults
from pipeline.training.answer_length import fitting_limit
from pipeline.training.health import AnswerFigures, HealthLimits
from pipeline.training.watch_plan import Workload, plan_watches


def answers(length=20, stops=8, repetition=0, kl=0):
    lengths = [length - 1, length + 1] * 4
    return AnswerFigures(
        length=lengths, stop_rate=[1] * stops + [0] * (8 - stops), repetition=[repetition] * 8, kl=[kl] * 8
    )


@pytest.mark.parametrize(
    ("limits", "now", "problem"),
    [
        ({}, {"stops": 6}, ""),  # two of eight may be chance
        ({}, {"stops": 3}, "the stop rate fell from 100% to 38%"),
        ({"must_stop": False}, {"stops": 0}, ""),
        ({}, {"repetition": 0.1}, ""),
        ({}, {"repetition": 0.5}, "repetition rose from 0% to 50%"),
        ({}, {"kl": 25}, "the KL reached 25.0 nats on answers of 20 tokens"),
        ({}, {"kl": 25, "length": 300}, ""),
        ({}, {"kl": 4, "length": 3}, ""),
        ({}, {"length": 2}, "empty answers rose from 0% to 50%"),
        ({"kl": 30}, {"kl": 25}, ""),
        ({"data_length": 10}, {"length": 50}, "answers grew from 20 to 50 tokens"),
        ({"data_length": 30}, {"length": 50}, ""),
    ],
)
def test_health(limits, now, problem):
    assert HealthLimits(**limits).problem(answers(**now), answers()) == problem


@pytest.mark.parametrize(
    ("kl", "gain", "is_healthy"), [(18, 16, True), (27, 16, False), (18, -20, False), (9, -20, True)]
)
def test_a_kl_that_the_liked_answers_explain_is_healthy(kl, gain, is_healthy):
    now = answers(kl=kl).model_copy(update={"liked_gain": [gain - 1, gain + 1]})
    assert (not HealthLimits().problem(now, answers())) == is_healthy


def test_two_watches_together_show_a_fall_that_neither_shows_alone():
    limits, start = HealthLimits(), AnswerFigures(length=[20] * 16, stop_rate=[1] * 12 + [0] * 4, repetition=[0] * 16)
    assert not limits.problem(answers(stops=3), start)
    assert limits.problem(answers(stops=3), start, previous=answers(stops=3))
    assert not limits.problem(answers(stops=5), start, previous=answers(stops=0))


def test_surely_better_is_a_one_sided_paired_t_test():
    generator = np.random.default_rng(0)
    for count in generator.integers(3, 30, 200):
        second = generator.normal(0, 5, count)
        first = second + generator.normal(0.4, 1, count)
        assert surely_better(first.tolist(), second.tolist()) == (
            ttest_rel(first, second, alternative="greater").pvalue < 0.05
        )


def test_missing_scores_are_left_out_and_vetoes_are_the_worst():
    assert surely_better([1, 1, 1, None], [0, 0, 0, 9])
    assert not surely_better([1, 1, None], [0, 0, 0])
    assert surely_better([0] * 4, [-math.inf] * 4) and not surely_better([-math.inf] * 4, [-math.inf] * 4)
    assert surely_better([math.inf] * 4, [0] * 4) and not surely_better([], [])
    assert not surely_better([1000, 0, 0, 0], [0] * 4)


@pytest.mark.parametrize(
    ("examples", "size", "epochs"),
    [(1, 4, 4), (60, 4, 2), (124, 4, 1), (300, 8, 1), (2000, 16, 1), (15_000, 64, 1), (10**6, 128, 1)],
)
def test_batch_and_epochs_follow_the_data(examples, size, epochs):
    assert defaults.batch_size(examples) == size
    assert defaults.epochs(DpoSettings.method, math.ceil(examples / size)) == epochs


def test_a_reward_model_gets_more_steps_and_ppo_any_number_of_epochs():
    assert [defaults.epochs(METHODS[stage].method, 33) for stage in ("sft", "reward")] == [1, 2]
    assert [defaults.epochs(METHODS[stage].method, 2) for stage in ("sft", "ppo")] == [4, 16]


def test_the_rate_joins_the_measured_end_to_the_published_one():
    def rate(steps, width=4096, **settings):
        return defaults.learning_rate(DpoSettings(model="m", data="d", out="o", **settings), steps, width)

    assert [rate(steps) for steps in (4, 32, 179, 1000, 9000)] == [8e-4, 8e-4, 8.9e-5, 1e-5, 1e-5]
    assert rate(32, length="learn") == rate(32, anchor=0) == rate(32, loss="ipo") == 1e-4
    assert [rate(2000, width, full=True) for width in (576, 4096, 8192)] == [5e-7, 5e-7, 2.5e-7]


def test_a_short_run_is_watched_less_often_and_a_long_one_on_more_prompts():
    settings, work = DpoSettings(model="m", data="d", out="o"), Workload(8 * 300, 200, 100, 64)
    short, long = (plan_watches(settings, steps, 256, work, on_cpu=True) for steps in (40, 4000))
    assert (short.every, short.prompts, short.answers) == (14, 8, 8)
    assert tuple(long) == (400, 256, 64)


def test_the_limit_on_new_tokens_fits_normal_answers(capsys):
    assert fitting_limit([10] * 20, [], 128, 2048) == 128
    assert fitting_limit([400] * 19 + [3000], [], 128, 2048) == 600
    assert fitting_limit([10], [500] * 15 + [math.inf], 256, 2048) == 750
    assert not capsys.readouterr().err
    assert fitting_limit([], [1500] * 8 + [math.inf] * 8, 256, 2048) == 2048
    assert fitting_limit([], [100] * 13 + [math.inf] * 3, 256, 2048) == 256
    assert fitting_limit([], [math.inf] * 16, 256, 2048) == 256
    assert "Only 0 of 16 answers" in capsys.readouterr().err


def test_the_kl_coefficient_answers_at_once_and_does_not_wind_down_on_the_way_up():
    controller = KlController(level=0.1)
    assert [controller.coefficient(kl, 4) for kl in (0, 2, 4)] == pytest.approx([0.1 / 2.5**2, 0.1 / 4, 0.1])
    assert controller.coefficient(8, 4) == pytest.approx(0.1 * 2**0.25 * 4)
    assert share_to_keep([8, 8], 4) == pytest.approx(math.sqrt(0.5))
    assert share_to_keep([3, 3], 4) == share_to_keep([-5, 15], 4) == 1


@pytest.mark.parametrize(("kls", "is_healthy"), [([2, 19] * 8, True), ([10, 11] * 8, False), ([0] * 15 + [210], False)])
def test_a_kl_near_the_usual_limit_must_be_surely_over_it(kls, is_healthy):
    start = AnswerFigures(length=[18] * 16, stop_rate=[1] * 16, repetition=[0] * 16)
    assert (not HealthLimits().problem(start.model_copy(update={"kl": kls}), start)) == is_healthy
    assert HealthLimits(kl=10).problem(start.model_copy(update={"kl": kls}), start)
