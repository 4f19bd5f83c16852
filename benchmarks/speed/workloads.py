"""The work that both sides do."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice
from pathlib import Path
from typing import Any

from pipeline.data.group import assistant, user

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, RATE = 16, 32, 1e-4
SAMPLES, PPO_EPOCHS, MINIBATCHES = 4, 2, 2


@dataclass(frozen=True)
class Workload:
    model: str
    device: str
    title: str
    stage: str
    groups: list[Json]  # a prompt, and responses from best to worst
    batch: int  # prompts in a step
    peer_batches: tuple[int, ...]  # the sizes of a pass that the peer chooses from
    new_tokens: int = 64
    token_budget: int | None = None  # ours, where it is not the default

    @property
    def pairs(self) -> list[Json]:
        return [
            {"prompt": [user(group["prompt"])], "chosen": [assistant(better)], "rejected": [assistant(worse)]}
            for group in self.groups
            for better, worse in combinations(group["responses"], 2)
        ]

    @property
    def demonstrations(self) -> list[Json]:
        return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in self.pairs]


def hh_pairs(data: Path) -> Iterator[Json]:
    with gzip.open(data / "hh_helpful/train.jsonl.gz") as file:
        for row in map(json.loads, file):
            chosen, rejected = (row[side].split("\n\nAssistant: ") for side in ("chosen", "rejected"))
            if len(chosen) == len(rejected) == 2 and chosen[1] != rejected[1]:
                yield {"prompt": chosen[0].removeprefix("\n\nHuman: "), "responses": [chosen[1], rejected[1]]}


def rankings(data: Path) -> Iterator[Json]:
    """Only strict orders, since TRL has no ties."""
    for row in json.loads(gzip.decompress((data / "qa_feedback/dev_feedback.json.gz").read_bytes())):
        votes = zip(combinations(range(4), 2), row["preference"], strict=True)
        winners = [pair[vote - 1] for pair, vote in votes if vote]
        order = sorted(range(4), key=winners.count, reverse=True)
        responses = [row[f"prediction {index + 1}"] for index in order]
        if [winners.count(index) for index in order] == [3, 2, 1, 0] and len(set(responses)) == 4:
            passages = "\n\n".join(" ".join(passage) for passage in row["passages"])
            yield {"prompt": f"{passages}\n\n{row['question']}", "responses": responses}


def real(data: Path) -> dict[str, Workload]:
    """Sized for two CPU cores. The ranking is the one whose prompt has the median length."""
    pairs, ranked = list(islice(hh_pairs(data), 64)), sorted(rankings(data), key=lambda group: len(group["prompt"]))
    median, work = [ranked[len(ranked) // 2]], partial(Workload, MODEL, "cpu")
    return {
        "sft": work("SFT, 64 HH replies", "sft", pairs, 16, (4, 8)),
        "reward": work("Reward model, 32 HH pairs", "reward", pairs[:32], 16, (1, 2)),
        "dpo": work("DPO, 32 HH pairs", "dpo", pairs[:32], 16, (1, 2)),
        "reward-rankings": work("Reward model, a qa_feedback ranking of 4", "reward", median, 1, (1,)),
        "dpo-rankings": work("DPO, a qa_feedback ranking of 4", "dpo", median, 1, (1,)),
        "ppo": work("PPO, 8 HH prompts, up to 64 tokens", "ppo", pairs[:8], 8, (4, 8)),
        "sampling": work("Sampling, 16 HH prompts, up to 64 tokens", "sample", pairs[:16], 16, (8, 16)),
        "sampling-long": work("Sampling, 8 HH prompts, up to 256 tokens", "sample", pairs[:8], 8, (8,), 256),
    }
