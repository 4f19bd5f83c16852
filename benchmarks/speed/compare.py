"""Alternates our runs and the peer's, each in a process of its own, and prints a table.

python -m benchmarks.speed.compare DATA_FOLDER --ppo-peer FOLDER_WITH_TRL_1_12
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed.workloads import Json, Workload, workloads

IMPORTS = ["torch", "datasets", "peft", "transformers.models.llama.modeling_llama"]  # paid for once, by neither side


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *arguments).result()


def set_up(work: Workload | None, folder: Path) -> float:
    from benchmarks.speed import ours

    if work:
        ours.prepare_reward(work, folder)
    return ours.matrix_rate()


def measure(work: Workload, peer_batch: int | None, reward: Path, ppo_peer: Path) -> Json:
    """One run: the peer's if it is given a batch size, else ours."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if peer_batch:
            sys.path[:0] = [str(ppo_peer)] * (work.stage == "ppo")
            from benchmarks.speed import peer

            result = peer.run(work, peer_batch, Path(folder), reward) | {"batch": peer_batch}
        else:
            from benchmarks.speed import ours

            result = ours.run(work, Path(folder), reward)
    unit = 1 if sys.platform == "darwin" else 1024
    return result | {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def compare(work: Workload, repeats: int, *places: Path) -> dict[str, list[Json]]:
    trials = [alone(measure, work, size, *places) for size in work.peer_batches]
    theirs, ours = [min(trials, key=lambda run: run["seconds"])], [alone(measure, work, None, *places)]
    for _ in range(repeats - 1):
        theirs.append(alone(measure, work, theirs[0]["batch"], *places))
        ours.append(alone(measure, work, None, *places))
    return {"peer": theirs, "ours": ours, "trials": trials}


def table_row(title: str, runs: dict[str, list[Json]]) -> str:
    times = [[run["seconds"] for run in runs[side]] for side in ("peer", "ours")]
    spans = [f"{median(own):.1f}" + f" ({min(own):.1f} to {max(own):.1f})" * (len(own) > 1) for own in times]
    memory = [f"{max(run['gigabytes'] for run in runs[side]):.1f}" for side in ("peer", "ours")]
    return f"| {' | '.join([title, *spans, f'{median(times[0]) / median(times[1]):.2f}', *memory])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds hh_helpful/ and qa_feedback/")
    parser.add_argument("--ppo-peer", type=Path, required=True, help="where pip's --target put trl==1.12.0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="names of workloads")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"))
    given = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    multiprocessing.set_forkserver_preload(IMPORTS)
    chosen = {name: work for name, work in workloads(given.data).items() if name in (given.only or [name])}
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        results: Json = {"gflops": alone(set_up, chosen.get("ppo"), Path(folder))}
        print(f"Matrix products: {results['gflops']:.0f} GFLOP/s\n")
        print("| Work | Peer (s) | Ours (s) | Ratio | Peer (GB) | Ours (GB) |\n|---|---|---|---|---|---|")
        for name, work in chosen.items():
            results[name] = compare(work, given.repeats, Path(folder, "reward"), given.ppo_peer.resolve())
            print(table_row(work.title, results[name]), flush=True)
            given.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
