"""Episodes with their rewards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from pipeline.algorithms.previews import answer_row
from pipeline.data.group import Group, instructed
from pipeline.episodes.episode import Episode
from pipeline.statistics.vetoes import known_mean
from pipeline.tokenization.renderer import Chat
from pipeline.training.job import Job


class Rollout(NamedTuple):
    episode: Episode
    score: float | None
    parts: dict[str, float | None] = {}  # each reward's own score
    judged: float | None = None  # by the judge that is only watched


class Rewards:
    def __init__(self, job: Job) -> None:
        assert job.inputs.reward
        self.mixture, self.system_prompt = job.inputs.reward, job.chat.system_prompt
        self.scorers = {name: reward.load(job.loader) for name, reward in self.mixture.rewards.items()}
        self.judge = job.inputs.watch_judge.load(job.loader) if job.inputs.watch_judge else None

    def as_group(self, episodes: Sequence[Episode]) -> Group:
        """One prompt's episodes, as a reward reads them."""
        assert episodes[0].group
        group = instructed(episodes[0].group, self.system_prompt)
        return replace(group, responses=[episode.response for episode in episodes])

    def score(self, episodes: Sequence[Sequence[Episode]], is_held_out: bool = False) -> list[list[Rollout]]:
        groups = [self.as_group(of_prompt) for of_prompt in episodes]
        scores = {name: scorer(groups) for name, scorer in self.scorers.items()}
        judged = self.judge(groups) if self.judge and is_held_out else None

        def rollout(i: int, k: int) -> Rollout:
            parts = {name: table[i][k] for name, table in scores.items()}
            return Rollout(episodes[i][k], self.mixture.total(parts), parts, judged[i][k] if judged else None)

        return [[rollout(i, k) for k in range(len(of_prompt))] for i, of_prompt in enumerate(episodes)]


def mean_rewards(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Of the sum, and of each reward where there are several."""
    names = rollouts[0].parts if len(rollouts[0].parts) > 1 else ()
    parts = {f"reward/{name}": known_mean(rollout.parts[name] for rollout in rollouts) for name in names}
    judged = known_mean(rollout.judged for rollout in rollouts)
    total = {"reward": known_mean(rollout.score for rollout in rollouts)}
    return total | parts | ({} if judged is None else {"judge": judged})


def rollout_metrics(chat: Chat, rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """A step's figures, and under "rollouts" its lines of rollouts.jsonl."""
    lines: list[dict[str, Any]] = [
        answer_row(chat, episode)
        | {"reward": score, "rewards": parts, "vetoed": score == -math.inf, "kl": episode.kl, "length": episode.length}
        for episode, score, parts, _ in rollouts
    ]
    return mean_rewards(rollouts) | {
        "kl": fmean(line["kl"] for line in lines),
        "length": fmean(line["length"] for line in lines),
        "stop_rate": fmean(line["finished"] for line in lines),
        "unscored": sum(line["reward"] is None for line in lines),
        "vetoed": sum(line["vetoed"] for line in lines),
        "sample": lines[0]["response"],
        "rollouts": lines,
    }
