"""A reward model with default settings, on 2,000 pairs that people judged. docs/results.md has the figures.

python benchmarks/human_preferences.py DATA_FOLDER
"""

import argparse
from pathlib import Path

import pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds hh_helpful/train.jsonl.gz and validation.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/human-preferences"))
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    validation = given.data / "hh_helpful/validation.jsonl.gz"
    reward = pipeline.reward(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=f"{given.data}/hh_helpful/train.jsonl.gz,limit=2000",
        eval_data=validation,
        out=given.out / "reward",
        precision=given.precision,
    )
    settings = {"max_prompts": 1000, "out": given.out / "audit", "precision": given.precision}
    print(pipeline.evaluate(model=reward, data=validation, **settings))


if __name__ == "__main__":
    main()
