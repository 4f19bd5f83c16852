"""How the calls went: the figures of a step, and the rule that stops a run whose tool never works."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pipeline.console import amount, say
from pipeline.data.agent_responses import failed_calls
from pipeline.episodes.episode import Episode, Failure
from pipeline.judges.functions import RewardFailed

NEVER_WORKED, STOPPED_WORKING = 32, 256  # failed calls in a row, after which a run stops
MODELS_FAULTS = (Failure.MALFORMED, Failure.UNKNOWN_TOOL)


class ToolFailed(RewardFailed):
    """Every process raises this at the same place, so they can still save together."""

    remedy = "Mend the tools or the environment, and go on with --resume."


@dataclass
class ToolHealth:
    has_worked: set[str] = field(default_factory=set)
    in_a_row: Counter[str] = field(default_factory=Counter)  # each tool's failures since it last worked
    totals: Counter[Failure | None] = field(default_factory=Counter)  # of all calls
    mentioned: set[tuple[str, Failure]] = field(default_factory=set)

    def note(self, episodes: Iterable[Episode]) -> None:
        """In the episodes' order, so that the outcome depends on neither timing nor processes."""
        latest = {}
        for tool, failure, detail in (call for episode in episodes for call in episode.calls):
            self.totals[failure] += 1
            if failure is None:
                self.has_worked.add(tool)
                self.in_a_row[tool] = 0
            elif failure not in MODELS_FAULTS:
                self.in_a_row[tool] += 1
                latest[tool] = detail
                if (tool, failure) not in self.mentioned:
                    self.mentioned.add((tool, failure))
                    say(f"A call of {tool} failed: {detail}. Further failures of this kind are only counted.")
        for tool, detail in latest.items():
            if self.in_a_row[tool] >= (STOPPED_WORKING if tool in self.has_worked else NEVER_WORKED):
                raise ToolFailed(
                    f"The tool {tool} failed on each of its last {self.in_a_row[tool]:,} calls. The last: {detail}. "
                    "If the model's arguments are to blame, have the tool return a message instead of raising."
                )

    def summary(self) -> str:
        kinds = [f"{count:,} {kind.replace('_', ' ')}" for kind in Failure if (count := self.totals[kind])]
        return f"{amount(self.totals.total(), 'tool call')}. Failed: {', '.join(kinds) or 'none'}."


def call_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """`turns` is a mean, and the others are counts. Without tools or an environment there are none."""
    if not any(episode.is_agent for episode in episodes):
        return {}
    failures = Counter(call.failure for episode in episodes for call in episode.calls)
    return {
        "turns": fmean(len(episode.own_turns) for episode in episodes),
        "out_of_turns": sum(episode.is_out_of_turns for episode in episodes),
        "calls": failures.total(),
        "failed_calls": sum(failed_calls(episode.response) for episode in episodes),
    } | {f"failed_calls/{failure}": failures[failure] for failure in Failure}
