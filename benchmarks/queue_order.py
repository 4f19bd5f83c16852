"""Fit a linear probe on human votes, then replay them to see whether the least certain pairs are worth asking first.

python benchmarks/queue_order.py DATA_FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem, t

import pipeline
from pipeline.algorithms.probe import fit
from pipeline.data.group import agreement
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.methods.reward import RewardSettings
from pipeline.stages.preparing import prepare
from pipeline.stages.splitting import split
from pipeline.tokenization.examples import Example
from pipeline.training.probe_features import remembered_states

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL, STEP, MOST, SEEDS = 2000, 100, 1000, 10
ORDERS = ("Random order", "Least sure first")

Featured = tuple[list[Example], list[np.ndarray]]


def featured(settings: RewardSettings) -> list[Featured]:
    """The pool and the held-out pairs, as the probe read them."""
    inputs = prepare(settings, world := World(settings))
    data, source = split(inputs), inputs.source
    parts = data.train, data.held_out
    loader = ModelLoader(settings, world)
    return [(list(part), remembered_states(loader, source, part)) for part in parts]


def replay(pool: Featured, held_out: Featured, seed: int, least_sure: bool) -> list[float]:
    """Both orders start with the same random votes. The probe is refitted after every STEP."""
    (examples, features), accuracies = pool, []
    queue = np.random.default_rng(seed).permutation(len(examples))
    for count in range(STEP, MOST + 1, STEP):
        weights, _ = fit([features[i] for i in queue[:count]], [examples[i].comparisons for i in queue[:count]])
        hits = [agreement(states @ weights, example.comparisons) for example, states in zip(*held_out, strict=True)]
        accuracies.append(np.mean([hit for hit in hits if hit is not None]))
        if least_sure:
            queue[count:] = sorted(queue[count:], key=lambda i: np.ptp(features[i] @ weights))
    return accuracies


def margin(values: np.ndarray) -> np.ndarray:
    return t.ppf(0.975, SEEDS - 1) * sem(values)


def draw(counts: range, curves: np.ndarray, path: Path) -> None:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.add_subplot()
    for name, by_seed in zip(ORDERS, curves, strict=True):
        axes.plot(counts, by_seed.mean(0), "o-", label=name)
        axes.fill_between(counts, by_seed.mean(0) - margin(by_seed), by_seed.mean(0) + margin(by_seed), alpha=0.2)
    axes.set(xlabel="human labels used", ylabel="held-out accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds hh_helpful/train.jsonl.gz and validation.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/queue-order"))
    given = parser.parse_args()
    train, validation = (given.data / f"hh_helpful/{name}.jsonl.gz" for name in ("train", "validation"))
    values = {
        "model": MODEL,
        "probe": True,
        "length": "learn",
        "eval_data": validation,
        "eval_limit": 1000,
        "overwrite": True,
    }
    for count in (POOL - 16, POOL):  # the second is a refit, after 16 more votes
        started = time.perf_counter()
        options = values | {"data": f"{train},limit={count}", "out": given.out / str(count)}
        print(f"{pipeline.reward(**options)}\n{count} pairs: {time.perf_counter() - started:.1f} s", flush=True)
    pool, held_out = featured(RewardSettings(**options))
    curves = 100 * np.array([[replay(pool, held_out, seed, way) for seed in range(SEEDS)] for way in (False, True)])
    counts, gains = range(STEP, MOST + 1, STEP), curves[1] - curves[0]
    for count, random, unsure, spread in zip(counts, *curves.mean(1), margin(gains), strict=True):
        print(f"| {count} | {random:.1f}% | {unsure:.1f}% | {unsure - random:+.1f} ± {spread:.1f} |")
    overall = gains[:, 1:].mean(1)
    print(f"Mean gain after the first {STEP}: {overall.mean():+.2f} ± {margin(overall):.2f} points")
    draw(counts, curves, given.out / "queue-order.png")


if __name__ == "__main__":
    main()
