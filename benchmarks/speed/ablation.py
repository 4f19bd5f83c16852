"""What each part of the CPU's tuning gains: our side of the benchmark, with that part off and with all on."""

import argparse
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.compare import alone, measure, prepare_reward
from benchmarks.speed.workloads import Json, Workload, real

PARTS = ("layers", "head", "blocks", "pages", "head+pages")


def without(part: str, work: Workload, reward: Path) -> Json:
    from pipeline.engine import cpu_tuning
    from pipeline.engine.backbone import Backbone
    from pipeline.engine.paths import FastPath

    dropped = {"layers": FastPath.CPU_LAYERS, "head": FastPath.CPU_HEAD}.get(part.partition("+")[0])
    candidates = Backbone.candidate_paths
    with ExitStack() as patches:
        patches.enter_context(patch.object(Backbone, "candidate_paths", lambda *given: candidates(*given) - {dropped}))
        if part == "blocks":
            patches.enter_context(patch.object(cpu_tuning, "attention_block", lambda usual, _: usual))
        if part.endswith("pages"):
            patches.enter_context(patch.object(cpu_tuning, "keeping_pages", nullcontext))
        return measure(work, None, reward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds hh_helpful/ and qa_feedback/")
    parser.add_argument("--only", nargs="+", default=["sft", "dpo-rankings", "sampling"], help="names of workloads")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    known = real(given.data)
    print("| Work | Without | Seconds | GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for work in map(known.__getitem__, given.only):
            if work.stage == "ppo":
                alone(prepare_reward, work, Path(folder))
            runs: dict[str, list[Json]] = {part: [] for part in ("nothing", *given.parts)}
            for _ in range(given.repeats):
                for part, results in runs.items():
                    results.append(alone(without, part, work, Path(folder, "reward")))
            for part, results in runs.items():
                times, peak = [run["seconds"] for run in results], max(run["gigabytes"] for run in results)
                spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
                print(f"| {work.title} | {part} | {spread} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
