"""Replay human votes to see how many of them a judge saves, when people review a part of its labels.

python -m benchmarks.judge_review DATA_FOLDER
"""

import argparse
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse
from scipy.special import expit

from benchmarks.queue_order import MODEL, POOL, SEEDS, Featured, featured, margin
from pipeline.algorithms import probe
from pipeline.engine.files.source import locate
from pipeline.judges.correction import JudgedPairs, choose, fit, text_features
from pipeline.methods.reward import RewardSettings

JUDGES = {"Probe fitted on other pairs": None, "Simulated, 70%": 0.7, "Simulated, 80%": 0.8, "Simulated, 90%": 0.9}
JUDGE_PAIRS = 400  # that the real judge is fitted on. They are neither labelled nor tested on
CHOOSING_POOL = 1100
BUDGETS = (100, 200, 400, 800)
REVIEWED = 0.2
SELECTIONS = ("random", "least confident", "against words", "against the probe", "confidence and words")


@dataclass(frozen=True)
class Pairs:
    """Each row is the first response less the second."""

    states: np.ndarray  # scaled so that a standard normal prior is the probe's penalty
    words: sparse.csr_array
    lengths: np.ndarray
    votes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Pairs":
        return Pairs(self.states[rows], self.words[rows], self.lengths[rows], self.votes[rows])

    def accuracy(self, weights: np.ndarray) -> float:
        return 100 * np.mean((self.states @ weights > 0) == self.votes)


def as_pairs(pool: Featured, held_out: Featured) -> list[Pairs]:
    """The probe's penalty is cross-validated once, on the pool's human votes, and then serves every fit."""
    _, penalty = probe.fit(pool[1], [example.comparisons for example in pool[0]])
    deviation = np.concatenate([states - states.mean(0) for states in pool[1]]).std(0)
    scale = (deviation + 0.05 * np.median(deviation)) * penalty**0.5
    tokenizer, parts = locate(MODEL).chat().tokenizer, []
    for examples, features in (pool, held_out):
        rows, texts = [], []
        for example, states in zip(examples, features, strict=True):
            first, second, share = example.comparisons[0]
            if share != 0.5:
                rows.append(((states[first] - states[second]) / scale, float(share > 0.5)))
                for side in (first, second):
                    whole = tokenizer.decode(example.responses[side], skip_special_tokens=True)
                    texts.append(whole.rstrip()[-example.characters[side] :])
        words, lengths = text_features(texts), np.log([len(text) for text in texts])
        states, votes = map(np.array, zip(*rows, strict=True))
        parts.append(Pairs(states.astype(float), words[::2] - words[1::2], lengths[::2] - lengths[1::2], votes))
    return parts


def simulated(pool: Pairs, agreement: float, random: np.random.Generator) -> np.ndarray:
    """The chances that a judge gives. It votes as the person did, unless a taste of its own is strong enough.

    That taste is for length and for one random direction of the features. Its confidence falls with the conflict
    between the two, blurred by as much noise, and has the three levels of a served judge.
    """
    taste = pool.states @ random.normal(size=pool.states.shape[1])
    taste, sides = taste / taste.std() + pool.lengths / pool.lengths.std(), 2 * pool.votes - 1
    leads = taste + sides * np.quantile(-sides * taste, agreement)
    sureness = abs(leads) + abs(leads).std() * random.normal(size=len(leads))
    confidence = np.array([0.6, 0.75, 0.95])[np.digitize(sureness, np.quantile(sureness, [1 / 3, 2 / 3]))]
    return np.where(leads > 0, confidence, 1 - confidence)


class Replay:
    """One judge and one seed."""

    def __init__(self, pool: Pairs, for_judge: Pairs, test: Pairs, agreement: float | None, seed: int) -> None:
        self.pool, self.test, random = pool, test, np.random.default_rng(seed)
        self.order = random.permutation(len(pool.votes))
        if agreement:
            chances = simulated(pool, agreement, random)
        else:
            chances = expit(pool.states @ fit(for_judge.states, for_judge.votes))
        self.judged = JudgedPairs(pool.words, np.arange(len(chances)), (chances > 0.5).astype(float), chances)

    @cached_property
    def by_probe(self) -> JudgedPairs:
        return replace(self.judged, features=self.pool.states)

    def suspicion(self, selection: str) -> np.ndarray:
        sides = 2 * self.judged.shares - 1
        return {
            "random": lambda: np.zeros(len(sides)),
            "least confident": lambda: -abs(self.judged.chances - 0.5),
            "against words": lambda: -sides * self.judged.usual_leads,
            "against the probe": lambda: -sides * self.by_probe.usual_leads,
            "confidence and words": self.judged.suspicion,
        }[selection]()

    def learnt(self, labels: np.ndarray) -> float:
        return self.test.accuracy(fit(self.pool.states, labels))

    def people_alone(self, count: int) -> float:
        asked = self.pool[self.order[:count]]
        return self.test.accuracy(fit(asked.states, asked.votes))

    def reviewed(self, count: int, selection: str = "confidence and words", corrects: bool = True) -> np.ndarray:
        """The pool's labels after people have voted on `count` pairs."""
        by_priority = self.order[np.argsort(-self.suspicion(selection)[self.order], kind="stable")]
        sample, suspects = choose(list(self.order), list(by_priority), count)
        asked, in_sample = (np.isin(self.judged.items, list(items)) for items in (sample | suspects, sample))
        corrected = self.judged.corrected(np.where(asked, self.pool.votes, np.nan), in_sample) if corrects else None
        return np.where(asked, self.pool.votes, self.judged.shares if corrected is None else corrected)


def cell(values: np.ndarray, form: str = ".1f") -> str:
    return f"{values.mean():{form}} ± {margin(values):.1f}"


def compare_selections(training: Pairs) -> None:
    """On the training pairs alone, so that the validation pairs play no part in the choice."""
    ways = list(product(SELECTIONS, (False, True)))
    gains = np.zeros((len(ways), len(JUDGES), SEEDS))
    for seed, (column, agreement) in product(range(SEEDS), enumerate(JUDGES.values())):
        rows = np.random.default_rng([1, seed]).permutation(len(training.votes))
        parts = np.split(rows, [CHOOSING_POOL, CHOOSING_POOL + JUDGE_PAIRS])
        replay = Replay(*(training[part] for part in parts), agreement, SEEDS + seed)
        accuracies = [replay.learnt(replay.reviewed(round(REVIEWED * CHOOSING_POOL), *way)) for way in ways]
        gains[:, column, seed] = np.array(accuracies) - replay.learnt(replay.judged.shares)
    print(f"| Selection | Corrected | {' | '.join(JUDGES)} | Mean gain over the judge alone |")
    for way, gain in zip(ways, gains, strict=True):
        by_judge = " | ".join(f"{mean:+.1f}" for mean in gain.mean(1))
        print(f"| {way[0]} | {way[1]} | {by_judge} | {cell(gain.mean(0), '+.2f')} |", flush=True)


def report(pool: Pairs, validation: Pairs, path: Path) -> None:
    counts, at = (*BUDGETS, len(pool.votes)), BUDGETS.index(round(REVIEWED * POOL))
    people, curves = np.zeros((SEEDS, len(counts))), np.zeros((len(JUDGES), SEEDS, 1 + len(BUDGETS)))
    agreements = np.zeros((len(JUDGES), SEEDS))
    for seed in range(SEEDS):
        rows = np.random.default_rng([2, seed]).permutation(len(validation.votes))
        for row, agreement in enumerate(JUDGES.values()):
            replay = Replay(pool, validation[rows[:JUDGE_PAIRS]], validation[rows[JUDGE_PAIRS:]], agreement, seed)
            labels = [replay.judged.shares, *map(replay.reviewed, BUDGETS)]
            curves[row, seed] = list(map(replay.learnt, labels))
            agreements[row, seed] = 100 * np.mean(replay.judged.shares == pool.votes)
        people[seed] = list(map(replay.people_alone, counts))
    print("People alone:", ", ".join(f"{count}: {cell(each)}" for count, each in zip(counts, people.T, strict=True)))
    print(f"| Judge | Agrees | Alone | With {' | '.join(map(str, BUDGETS))} | {BUDGETS[at]} against all; as many |")
    for name, agreed, curve in zip(JUDGES, agreements, curves, strict=True):
        leads = " | ".join(cell(curve[:, 1 + at] - people[:, column], "+.1f") for column in (-1, at))
        print(f"| {name} | {agreed.mean():.1f} | {' | '.join(map(cell, curve.T))} | {leads} |")
    draw(counts, people, curves, path)


def draw(counts: tuple[int, ...], people: np.ndarray, curves: np.ndarray, path: Path) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    for axes, name, curve in zip(figure.subplots(1, len(JUDGES), sharey=True), JUDGES, curves, strict=True):
        for label, xs, by_seed in (("People at random", counts, people), ("Judge with review", BUDGETS, curve[:, 1:])):
            axes.errorbar(xs, by_seed.mean(0), margin(by_seed), fmt="o-", markersize=4, label=label)
        axes.axhline(curve[:, 0].mean(), color="grey", linestyle="--", label="Judge alone")
        axes.set(title=name, xlabel="human labels", xscale="log")
        axes.set_xticks((100, 400, POOL), ("100", "400", f"{POOL:,}"))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("held-out accuracy (%)")
    figure.axes[-1].legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds hh_helpful/train.jsonl.gz and validation.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/judge-review"))
    given = parser.parse_args()
    train, validation = (given.data / f"hh_helpful/{name}.jsonl.gz" for name in ("train", "validation"))
    sources = {"data": f"{train},limit={POOL}", "eval_data": validation}
    settings = RewardSettings(model=MODEL, probe=True, precision="bf16", out=given.out, **sources)
    pool, held_out = as_pairs(*featured(settings))
    compare_selections(pool)
    report(pool, held_out, given.out / "judge-review.png")


if __name__ == "__main__":
    main()
