"""The sentiment task with default settings and a KL target, over three seeds. docs/results.md has the figures.

python -m benchmarks.sentiment_defaults DATA_FOLDER
"""

import argparse
from pathlib import Path
from statistics import fmean

import pipeline
from benchmarks.sentiment import EPISODES, HELD_OUT, MODEL, RESPONSES, TRUE_REWARD, WRITING, write_prompts

KL_TARGET, SEEDS = 3, (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/")
    parser.add_argument("--out", type=Path, default=Path("runs/sentiment-defaults"))
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    out, shared = given.out, WRITING | {"precision": given.precision}
    out.mkdir(parents=True, exist_ok=True)
    train, held_out = (write_prompts(given.data / f"sst2/{part}.tsv", out / f"{part}.txt") for part in ("train", "dev"))
    different = list(dict.fromkeys(train.read_text(encoding="utf-8").splitlines(keepends=True)))
    train.write_text("".join(different[: EPISODES // RESPONSES]), encoding="utf-8")  # one epoch draws all the samples

    models = []
    for seed in SEEDS:
        settings = {"data": train, "held_out": 0, "kl_target": KL_TARGET, "seed": seed, "out": out / f"seed-{seed}"}
        models.append(pipeline.ppo(model=MODEL, reward=TRUE_REWARD, **settings, **shared))
        kls = [row["kl"] for row in models[-1].metrics]
        print("KL by ten steps:", [round(fmean(kls[start : start + 10]), 2) for start in range(0, len(kls), 10)])
    settings = {"data": held_out, "max_prompts": HELD_OUT, "out": out / "eval"}
    print(pipeline.evaluate(model=models, baseline=MODEL, judge=TRUE_REWARD, **settings, **shared))


if __name__ == "__main__":
    main()
