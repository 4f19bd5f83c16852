"""What a policy writes for held-out prompts, since a loss can improve while the text decays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pipeline.console import amount, excerpt
from pipeline.engine.model import Model
from pipeline.episodes.episode import Episode
from pipeline.episodes.rolling_out import LocalActor, Reference, Task, roll_out
from pipeline.hashing import number
from pipeline.methods.method import Previewing
from pipeline.tokenization.messages import answer_text, reasoning
from pipeline.tokenization.renderer import Chat
from pipeline.training.algorithm import Findings
from pipeline.training.health import AnswerFigures
from pipeline.training.job import Job


def held_out_tasks(job: Job, count: int) -> list[Task]:
    """Where there are too few prompts, they are answered again. Where none is held out, training prompts stand in."""
    examples, tasks = job.data.held_out or job.data.typical, []
    for index in range(count):
        visit, place = divmod(index, len(examples))
        example = examples[place]
        tasks.append(Task([number(job.settings.seed, example.prompt) + visit], example.group, example.prompt))
    return tasks


def answer_row(chat: Chat, episode: Episode) -> dict[str, Any]:
    message = episode.response.message
    row = {"prompt": chat.decode(episode.prompt), "response": answer_text(message), "finished": episode.stopped}
    return row | {"reasoning": reasoning(message)} if reasoning(message) else row


def describe(chat: Chat, episodes: Sequence[Episode]) -> Findings:
    if not episodes:
        return Findings()
    results = {name: mean for name, mean in AnswerFigures.of(episodes).means().items() if name != "repetition"}
    count = amount(len(episodes), "sampled answer")
    line = f"{count}: {results['length']:.0f} tokens on average, {results['stop_rate']:.0%} stop"
    if "kl" in results:
        line += f", KL {results['kl']:.2f} nats from the reference"
    rows = [answer_row(chat, episode) for episode in episodes]
    first = rows[0]["response"]
    if not first and "reasoning" in rows[0]:
        first = f"(only reasoning) {rows[0]['reasoning']}"
    return Findings(results, [f"{line}. The first:", f"  {excerpt(first)}"], rows)


@dataclass(frozen=True)
class Previews:
    """For a method that trains on the data's responses, and samples only to be watched."""

    settings: Previewing
    job: Job
    actor: LocalActor
    reference: Model | None

    @classmethod
    def of_tuned_model(cls, settings: Previewing, job: Job, policy: Model, reference: Model | None) -> Self:
        """The starting model answers sensibly already, so its answers help to set the limit on new tokens."""
        has_prompts = job.settings.eval_limit and (job.settings.held_out or job.data.held_out)
        is_sampled = bool(settings.samples and has_prompts)
        decoding = job.decoding(settings, policy if is_sampled else None)
        if not reference and is_sampled and job.settings.eval_every != 0:
            reference = job.free_reference()
        return cls(settings, job, job.actor(policy, decoding), reference)

    def episodes(self, count: int) -> list[Episode]:
        tasks, decoding = held_out_tasks(self.job, count), self.actor.decoding
        if tasks and (context := self.job.source.context):
            room = context - max(len(task.prompt or ()) for task in tasks)
            decoding = replace(decoding, max_new_tokens=min(decoding.max_new_tokens, room))
        reference = Reference(self.reference) if self.reference and decoding.temperature else None
        return [episode for (episode,) in roll_out(replace(self.actor, decoding=decoding), tasks, reference)]

    def figures(self, count: int) -> AnswerFigures | None:
        return AnswerFigures.of(self.episodes(count)) if count else None

    def findings(self) -> Findings:
        return describe(self.job.chat, self.episodes(min(len(self.job.data.held_out), self.settings.samples)))
