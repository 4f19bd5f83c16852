"""Time and memory of `align data check` on generated JSON Lines: without a model, with one, and from the cache.

python benchmarks/data_scale.py --model HuggingFaceTB/SmolLM2-135M-Instruct --rows 100000 1000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for n in range(count):
            print(json.dumps({"prompt": f"What is {n} plus 7?", "completion": f"It is {n + 7}."}), file=file)


def measure(arguments: list[str], cache: Path, rows: int) -> dict[str, float]:
    """Each run is a process of its own, on one thread, so that its peak memory and CPU time are its own."""
    environment = os.environ | {"ALIGN_CACHE": str(cache), "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pipeline", "data", "check", "--json", *arguments]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["kept"] != rows:
        raise SystemExit(f"{' '.join(command)} did not keep all {rows:,} rows.")
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "wall_seconds": round(time.monotonic() - start, 1),
        "peak_mb": round(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    model = ["--model", options.model]
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "rows.jsonl")
            write_rows(data, rows)
            for run, flags in {"check": [], "tokenise": model, "cached": model}.items():
                figures = measure([str(data), *flags], Path(scratch, "cache"), rows)
                print(json.dumps({"rows": rows, "run": run, **figures}), flush=True)


if __name__ == "__main__":
    main()
