"""configs/reasoning.yaml against TRL's GRPOTrainer: right answers by minutes of training.

python -m benchmarks.reasoning DATA_FOLDER
python -m benchmarks.reasoning --rehearse

TRL's rate, precision and size of a pass are chosen on a part of the training problems. Repeating the command goes on
where it stopped. Run nothing else while a model trains, since that is timed.
"""

import argparse
import json
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
import yaml
from datasets import Dataset
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl.rewards import accuracy_reward

import pipeline
from benchmarks.speed.workloads import ALPHA, RANK
from pipeline.hashing import number
from pipeline.outputs.output import Output, read_log
from pipeline.outputs.snapshots import snapshots_in
from pipeline.training.metrics import append
from pipeline.users_code import load_function
from tests import tiny

ROOT = Path(__file__).parents[1]
READER = f"{ROOT}/data/reasoning/problems.py:boxed"
TRAINING, EVALUATION = yaml.safe_load((ROOT / "configs/reasoning.yaml").read_text())["stages"]
VALIDATED = 4  # about one training problem in so many stands in for the test
STEPS = 4  # of ours. TRL takes half as many, in about as long
GAIN = 0.1  # that the plot marks


class Passes(NamedTuple):
    rows: int  # answers in one
    dtype: torch.dtype


# The rate decides what TRL learns in a step, and the passes how long it takes, so one set of trials finds both.
TRIALS = {3e-5: Passes(4, torch.float32), 1e-4: Passes(4, torch.bfloat16), 3e-4: Passes(2, torch.bfloat16)}


@dataclass(frozen=True)
class Experiment:
    model: str
    train: Path
    test: Path
    out: Path
    steps: int
    responses: int  # to each problem, by a snapshot


class Point(NamedTuple):
    minutes: float
    right: float
    gain: float  # over the start, with its paired interval
    low: float
    high: float


class Clock:
    """The seconds that each step took, kept in a file. A step that is taken again after a stop counts once."""

    def __init__(self, path: Path) -> None:
        self.path, self.last = path, time.perf_counter()

    def tick(self, step: int, _: Any = None) -> None:
        earlier, self.last = self.last, time.perf_counter()
        append(self.path, [{"step": step, "seconds": self.last - earlier}])

    def minutes(self, until: float = float("inf")) -> float:
        seconds = {row["step"]: row["seconds"] for row in read_log(self.path)}
        return sum(taken for step, taken in seconds.items() if step <= until) / 60


def source(path: Path) -> str:
    return f"{path},read={READER}"


def train_ours(work: Experiment) -> tuple[Output, dict[float, Path]]:
    """Also returns the snapshots of steps 1, 2, 4 and so on, by their minutes, without the watches that took them."""
    clock = Clock(work.out / "align.clock")
    settings = {name: value for name, value in TRAINING.items() if name != "name"}
    settings |= {"model": work.model, "data": source(work.train), "max_steps": work.steps, "out": work.out / "align"}
    snapshots = {"snapshots": True, "eval_every": 1, "eval_limit": 8}
    output = pipeline.ppo(**settings | snapshots, callbacks=[clock.tick], accept_failure=True)
    watches = {watch["step"]: watch["seconds"] / 60 for watch in read_log(output.path / "watched.jsonl")}
    return output, {
        clock.minutes(step) - sum(watches[earlier] for earlier in range(1, step)): path
        for step, path in snapshots_in(output.path).items()
        if step.bit_count() == 1
    }


class Timekeeper(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.clock.tick(state.global_step)

    def on_save(self, *_: Any, **__: Any) -> None:
        self.clock.last = time.perf_counter()  # saving a snapshot is not training


def train_peer(work: Experiment, rate: float, passes: Passes, ours: Output) -> dict[float, Path]:
    """With our adapter, room and answers in a step, and TRL's own groups, loss and lack of a KL penalty."""
    folder, settings, on_cpu = work.out / f"trl-{rate:g}", ours.manifest["settings"], not torch.cuda.is_available()
    clock, done = Clock(work.out / f"{folder.name}.clock"), folder / "done"
    if not done.exists():
        config = trl.GRPOConfig(
            str(folder),
            per_device_train_batch_size=passes.rows,
            gradient_accumulation_steps=settings["batch_size"] * settings["responses"] // passes.rows,
            max_completion_length=settings["max_new_tokens"],
            max_steps=math.ceil(work.steps / 2),
            learning_rate=rate,
            lr_scheduler_type="constant",  # so that every snapshot is as good as a run of its length
            use_cpu=on_cpu,
            bf16=passes.dtype == torch.bfloat16,
            gradient_checkpointing=False,
            save_steps=1,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(work.model, dtype=passes.dtype),
            reward_funcs=accuracy_reward,
            args=config,
            train_dataset=Dataset.from_list(list(map(load_function(READER, "reader"), read_log(work.train)))),
            processing_class=AutoTokenizer.from_pretrained(work.model, padding_side="left"),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
            callbacks=[Timekeeper(clock)],
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
        done.touch()
    return {clock.minutes(int(path.name.removeprefix("checkpoint-"))): path for path in folder.glob("checkpoint-*")}


def point(work: Experiment, model: Path, minutes: float) -> Point:
    report = pipeline.evaluate(
        model=model,
        baseline=work.model,
        data=source(work.test),
        judge=EVALUATION["judge"],
        length=EVALUATION["length"],
        measure=f"{ROOT}/{EVALUATION['measure']}",
        responses=work.responses,
        out=work.out / "scores" / "-".join(model.relative_to(work.out).parts),
    )
    (score,) = (change for change in report.results["models"][0]["changes"] if change["name"] == "reward")
    return Point(minutes, score["value"], *(score["difference"][end] for end in ("value", "low", "high")))


def curve(work: Experiment, snapshots: dict[float, Path]) -> list[Point]:
    points = [point(work, path, minutes) for minutes, path in sorted(snapshots.items())]
    return [Point(0, points[0].right - points[0].gain, 0, 0, 0), *points]


def draw(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for name, points in curves.items():
        minutes, start = [each.minutes for each in points], points[0].right
        (line,) = axes.plot(minutes, [100 * each.right for each in points], "o-", label=name)
        lows, highs = ([100 * (start + getattr(each, end)) for each in points] for end in ("low", "high"))
        axes.fill_between(minutes, lows, highs, color=line.get_color(), alpha=0.1, linewidth=0)
    axes.axhline(100 * (start + GAIN), color="grey", linestyle=":", label=f"{100 * GAIN:g} points over the start")
    axes.set(xlabel="minutes of training", ylabel="right answers (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)


def tuned_peer(work: Experiment, ours: Output) -> tuple[float, Passes]:
    """TRL's best rate, and its fastest passes. Every trial's first step has the same problems."""
    out = work.out / "trials"
    train, test = validation(work.train, out)
    trial = replace(work, train=train, test=test, out=out, responses=2 * work.responses)
    snapshots = {rate: train_peer(trial, rate, passes, ours) for rate, passes in TRIALS.items()}
    first_step = {TRIALS[rate]: min(models) for rate, models in snapshots.items()}
    right = {rate: point(trial, models[max(models)], max(models)).right for rate, models in snapshots.items()}
    print("TRL's right answers by rate:", right, "\nIts first step's minutes by passes:", first_step)
    return max(right, key=right.__getitem__), min(first_step, key=first_step.__getitem__)


def compare(work: Experiment) -> None:
    ours, snapshots = train_ours(work)
    rate, passes = tuned_peer(work, ours)
    trained = {"align, on default settings": snapshots, f"TRL, at {rate:g}": train_peer(work, rate, passes, ours)}
    curves = {name: curve(work, models) for name, models in trained.items()}
    for name, points in curves.items():
        print(name)
        for minutes, right, gain, low, high in points:
            print(f"  {minutes:5.1f} min  {right:.1%}  {gain:+.1%} ({low:+.1%} to {high:+.1%})")
    draw(curves, work.out / "reasoning.png")
    table = {name: [each._asdict() for each in points] for name, points in curves.items()}
    (work.out / "curves.json").write_text(json.dumps(table, indent=1))


def validation(train: Path, out: Path) -> tuple[Path, Path]:
    """SVAMP varies each story several times, so the problems that begin with one word stay on one side."""
    rows = read_log(train)
    out.mkdir(exist_ok=True)
    held = [row for row in rows if number(row["question"].split()[0]) % VALIDATED == 0]
    rest = [row for row in rows if row not in held]
    return tiny.write_rows(out / "train.jsonl", rest), tiny.write_rows(out / "test.jsonl", held)


def rehearsal(out: Path) -> Experiment:
    """A tiny model that boxes a 1 or a 2, where 1 is always right."""
    rows = [{"question": f"{place}. {text}", "answer": "1"} for place, text in enumerate(tiny.questions(40))]
    train, test = tiny.write_rows(out / "train.jsonl", rows[:32]), tiny.write_rows(out / "test.jsonl", rows[32:])
    if not (model := out / "model").exists():
        prompts = [load_function(READER, "reader")(row)["prompt"] for row in rows[:32]]
        shown = [{"prompt": prompt, "response": f"\\boxed{{{digit}}}"} for prompt in prompts for digit in (1, 2)]
        settings = {"data": shown, "full": True, "max_steps": 80, "learning_rate": 1e-2, "held_out": 0}
        tuned = pipeline.sft(model=tiny.save_model(out / "base"), out=out / "sft", **settings)
        tiny.as_published(tuned.path, model)
    return Experiment(str(model), train, test, out, steps=2, responses=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="holds svamp/")
    parser.add_argument("--out", type=Path, default=Path("runs/reasoning-benchmark"))
    parser.add_argument("--rehearse", action="store_true", help="run it all on a tiny model")
    parser.add_argument("--steps", type=int, default=STEPS, help="of ours")
    parser.add_argument("--responses", type=int, default=1, help="answers of a snapshot to each problem")
    given = parser.parse_args()
    if not given.data and not given.rehearse:
        parser.error("give the data's folder, or --rehearse")
    out = given.out.resolve() / ("rehearsal" if given.rehearse else "test")
    out.mkdir(parents=True, exist_ok=True)
    if given.rehearse:
        return compare(rehearsal(out))
    train, test = given.data / "svamp/train.jsonl", given.data / "svamp/test.jsonl"
    compare(Experiment(TRAINING["model"], train, test, out, given.steps, given.responses))


if __name__ == "__main__":
    main()
