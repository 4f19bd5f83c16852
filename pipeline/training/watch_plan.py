"""How often a run is watched, and on how many prompts. Costs are counted in tokens, so no clock changes a result."""

from typing import NamedTuple

from pipeline.methods.method import TrainingSettings

WATCHES = 10  # after the one at the start
SHARE_OF_WORK = 0.11
FEWEST, MOST_ANSWERS = 8, 64  # prompts or answers in a watch
INFERENCE = 0.5  # of the cost of training on the same tokens
# One step of decoding takes about as long as training on so many tokens, however few answers it extends.
DECODING_STEP = {"cpu": 10, "gpu": 200}


class Workload(NamedTuple):
    """A method's work, as its plan needs it."""

    step: float  # tokens that take as long to train on as one step takes
    scored: float = 0  # tokens in a held-out example, if the method measures those
    answered: float = 0  # tokens in a prompt and a sampled answer, if it samples
    decoded: float = 0  # steps of decoding until the longest answer ends
    step_decodes: bool = False  # a training step takes as many


class WatchPlan(NamedTuple):
    every: int = 0  # steps between watches, or 0 for none
    prompts: int = 0  # held-out examples that are scored
    answers: int = 0  # that are sampled

    @property
    def measures(self) -> bool:
        return bool(self.every and (self.prompts or self.answers))


def plan_watches(settings: TrainingSettings, steps: int, held_out: int, work: Workload, on_cpu: bool) -> WatchPlan:
    """A short run is watched less often, since a watch on very few prompts would show nothing.

    Where the data leaves no prompt to hold out, a policy answers training prompts, which still shows garbage.
    """
    has_prompts = held_out or (settings.held_out and settings.eval_limit)
    fewest_answers = getattr(settings, "samples", FEWEST) if work.answered and has_prompts else 0
    scored = held_out if work.scored else 0
    if settings.eval_every is not None:
        return WatchPlan(settings.eval_every, scored, fewest_answers if scored else max(fewest_answers, held_out))
    if not (scored or fewest_answers or settings.snapshots):
        return WatchPlan()
    fewest_prompts = min(FEWEST, scored)
    # An answer is read three times: by the sampler, by the reference, and by a reward or the 16-bit policy.
    growing = INFERENCE * (fewest_prompts * work.scored + 3 * fewest_answers * work.answered)
    fixed = work.decoded * DECODING_STEP["cpu" if on_cpu else "gpu"] if fewest_answers else 0
    budget = SHARE_OF_WORK * steps * (work.step + (fixed if work.step_decodes else 0))
    count = max(1, min(WATCHES, steps, int(budget / max(1, growing + fixed)) - 1))
    every = -(-steps // count)
    scale = max(1, (budget / (count + 1) - fixed) / max(1, growing))
    answers = max(fewest_answers, min(int(scale * fewest_answers), MOST_ANSWERS))
    return WatchPlan(every, min(int(scale * fewest_prompts), scored), answers)
