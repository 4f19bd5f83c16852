"""The sampling rows on a running llama.cpp server, as a reference. docs/performance.md says how to start it."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.speed.workloads import Workload, real
from pipeline.data.group import user
from pipeline.engine.files.source import locate

SLOTS = 64  # as the server's --parallel


def answer(url: str, work: Workload, seed: int, prompt: list[int]) -> int:
    """The number of tokens in all its responses. They are drawn from the whole distribution, as ours are."""
    body = {"prompt": prompt, "n_cmpl": work.samples, "n_predict": work.new_tokens, "seed": seed * work.samples}
    body |= {"samplers": ["temperature"], "temperature": 1, "cache_prompt": False}
    with urlopen(Request(f"{url}/completion", json.dumps(body).encode())) as reply:
        found = json.load(reply)
    return sum(response["tokens_predicted"] for response in (found if work.samples > 1 else [found]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds hh_helpful/ and qa_feedback/")
    parser.add_argument("--url", required=True, help="as in http://127.0.0.1:8080")
    parser.add_argument("--only", nargs="+", default=["sampling", "sampling-long", "sampling-varied"])
    given = parser.parse_args()
    print("| Work | Seconds | Tokens |\n|---|---|---|")
    for work in map(real(given.data).__getitem__, given.only):
        chat = locate(work.model).chat()
        prompts, started = [chat.prompt([user(group["prompt"])]) for group in work.groups], time.perf_counter()
        with ThreadPoolExecutor(SLOTS // work.samples) as threads:
            tokens = sum(threads.map(partial(answer, given.url, work), range(len(prompts)), prompts))
        print(f"| {work.title} | {time.perf_counter() - started:.1f} | {tokens:,} |", flush=True)


if __name__ == "__main__":
    main()
