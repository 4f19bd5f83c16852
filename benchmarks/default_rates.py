"""DPO at its default rate, on models of three sizes and in runs of two lengths. docs/results.md has the figures.

python benchmarks/default_rates.py
"""

import argparse
from pathlib import Path

import pipeline

RUNS = (("135M", 12), ("135M", 120), ("360M", 12), ("1.7B", 6))  # a size, and its steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/default-rates"))
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    for size, steps in RUNS:
        output = pipeline.dpo(
            model=f"HuggingFaceTB/SmolLM2-{size}-Instruct",
            data="data/honesty/rankings.jsonl",
            batch_size=4,
            max_steps=steps,
            max_new_tokens=32,
            precision=given.precision,
            out=given.out / f"{size}-{steps}",
        )
        print(output, flush=True)
    print(pipeline.runs(given.out))


if __name__ == "__main__":
    main()
