"""One model against the baseline, as the judge sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from pipeline.console import excerpt
from pipeline.data.group import Group
from pipeline.errors import UserError
from pipeline.evaluation.changes import SHOWN
from pipeline.evaluation.evidence import COUNTED, MISSING, PairJudgments, PairState, counted
from pipeline.evaluation.judging import AnswerScores, Judge
from pipeline.evaluation.people import Poll
from pipeline.evaluation.report.shown import shown_pair
from pipeline.judges.verdicts import Verdict
from pipeline.outputs.report import Contest, ReviewedShare, ShownPair, WinCounts
from pipeline.statistics import estimates
from pipeline.statistics.rounding import share_won
from pipeline.tokenization.messages import own_text, response_text

HESITANT = 0.55  # a chat judge's confidence, below which it has hardly chosen
TIE, NONE = Verdict(0.5), Verdict(None)


def same(pair: Group) -> bool:
    return response_text(pair.responses[0]) == response_text(pair.responses[1])


def characters(pairs: Sequence[Group]) -> np.ndarray:
    """[2, pairs]: of the model's answers, and of the baseline's."""
    return np.array([[len(own_text(pair.responses[side])) for pair in pairs] for side in (0, 1)])


@dataclass(frozen=True)
class Pairs:
    """A model's answers, each beside the baseline's."""

    groups: Sequence[Group]
    whole: Sequence[bool]  # whether both answers are
    clusters: Sequence[int]

    @property
    def states(self) -> Sequence[PairState]:
        """Without any judge."""
        return self.judgments(dict.fromkeys(self.contested, (PairState.NOT_ASKED, NONE))).states

    @cached_property
    def contested(self) -> list[int]:
        """The places of those that need a judge."""
        return [row for row, pair in enumerate(self.groups) if self.whole[row] and not same(pair)]

    def judgments(self, found: dict[int, tuple[PairState, Verdict]]) -> PairJudgments:
        """From what a judge made of some of them. Equal answers tie."""
        usual = [(PairState.IDENTICAL, TIE) if whole else (PairState.UNANSWERED, NONE) for whole in self.whole]
        states, verdicts = zip(*(found.get(row, default) for row, default in enumerate(usual)), strict=True)
        return PairJudgments(states, verdicts, self.clusters, np.empty((len(states), 0)))

    def by_judge(self, judge: Judge, ours: AnswerScores, theirs: AnswerScores) -> PairJudgments:
        """A judge that scores has done so already."""
        rows = self.contested
        if judge.compare:
            verdicts = dict(zip(rows, judge.compare([self.groups[row] for row in rows]), strict=True))
        else:
            verdicts = {row: by_scores(ours[row], theirs[row]) for row in rows}
            unscored = (row for row, whole in enumerate(self.whole) if whole and None in (ours[row], theirs[row]))
            verdicts |= dict.fromkeys(unscored, NONE)
        asked = len(verdicts) if judge.compare else sum(self.whole)
        if 0 < asked == sum(verdict.share is None for verdict in verdicts.values()):
            cause = excerpt(next(iter(verdicts.values())).reason, 300) or "Check it on one by hand."
            if cause.startswith("Its reply could not be read"):
                cause += " It must follow the JSON schema, or end in a plain line such as `Verdict: A`."
            raise UserError(f"The judge {judge.name} gave no usable answer for any pair. {cause}")
        states = {row: PairState.UNJUDGED if each.share is None else PairState.JUDGED for row, each in verdicts.items()}
        return self.judgments({row: (states[row], verdict) for row, verdict in verdicts.items()})

    def by_people(self, polls: dict[int, Poll], assistant: PairJudgments | None) -> PairJudgments:
        """The `assistant`'s verdicts and the answers' lengths predict the votes on the pairs that nobody sees."""
        judgments = self.judgments({row: (poll.state, Verdict(poll.share)) for row, poll in polls.items()})
        if not assistant:
            return judgments
        return replace(judgments, predictors=vote_predictors(self.groups, assistant.verdicts))


def vote_predictors(pairs: Sequence[Group], verdicts: Sequence[Verdict]) -> np.ndarray:
    """[pairs, 2]: the first answer's lead with a judge, and in length."""
    ours, theirs = np.log1p(characters(pairs))
    return np.column_stack([[verdict.lead for verdict in verdicts], np.tanh(ours - theirs) / 2])


def by_scores(first: float | None, second: float | None) -> Verdict:
    if first is None or second is None:
        return NONE
    return Verdict(share_won(first, second))


def tally(judgments: PairJudgments, responses: int = 1) -> WinCounts:
    """With several `responses` to a prompt, their pairs stand side by side."""
    shares = [verdict.share for verdict in judgments.verdicts if verdict.share is not None]
    rate, prompts = judgments.win_rate(), int(judgments.where(*COUNTED).reshape(-1, responses).any(1).sum())
    return WinCounts(
        win_rate=rate and replace(rate, count=prompts),
        wins=sum(share > 0.5 for share in shares),
        ties=sum(share == 0.5 for share in shares),
        losses=sum(share < 0.5 for share in shares),
    )


def verdict_risk(counts: WinCounts) -> float:
    """How often an equal model with as many ties would be called worse. One that is surely better runs no such risk."""
    if not counts.win_rate or counts.win_rate.low > 0.5:
        return 0.0
    return estimates.false_loss_risk((counts.wins or 0) + (counts.losses or 0), counts.ties or 0)


def reviewed_share(judgments: PairJudgments, assistant: PairJudgments) -> ReviewedShare:
    alone = replace(judgments, predictors=judgments.predictors[:, :0])
    votes, rate = judgments.count(PairState.JUDGED), assistant.win_rate()
    widths = [float(np.ptp(each.shares(None).interval())) for each in (alone, judgments)] if votes else [0, 1]
    return ReviewedShare(votes, round(votes * (widths[0] / widths[1]) ** 2), rate.value if rate else None)


def length_controlled(pairs: Sequence[Group], judgments: PairJudgments) -> estimates.Estimate | None:
    """Equal answers tie without a vote, so they are counted in the proportion in which the others have one."""
    judged, equal = (np.flatnonzero(judgments.where(state)) for state in COUNTED)
    others = len(pairs) - len(equal) - judgments.count(PairState.UNANSWERED)
    rows = sorted([*judged, *equal[: round(len(equal) * len(judged) / others) if others else None]])
    if not rows:
        return None
    shares = [judgments.verdicts[row].share or 0.0 for row in rows]
    rate = estimates.length_controlled(shares, *characters([pairs[row] for row in rows]).tolist())
    # It takes pairs to be independent, so its interval grows as that of their plain mean does with the clusters.
    clustered, alone = (
        float(np.ptp(estimates.Shares(shares, clusters).interval()))
        for clusters in ([judgments.clusters[row] for row in rows], None)
    )
    if not rate:
        return None
    rate = rate.widened(max(1, clustered / alone))
    # The missing pairs may all be losses. The upper end stays, or a gap could hide a sure loss from the gate.
    return replace(rate, low=rate.low * (1 - judgments.count(*MISSING) / len(pairs)))


def contest(pairs: Sequence[Group], judgments: PairJudgments, margins: Sequence[float], responses: int = 1) -> Contest:
    """`margins` say which wins and losses are the clearest."""
    verdicts = judgments.verdicts
    shares = {row: verdict.share for row, verdict in enumerate(verdicts) if verdict.share is not None}
    ours, theirs = characters([pairs[row] for row in shares])
    ranked = sorted(shares, key=lambda row: (shares[row], margins[row]))
    missing = sorted(np.flatnonzero(judgments.where(*MISSING)).tolist(), key=lambda row: not verdicts[row].reason)

    def shown(rows: Iterable[int]) -> list[ShownPair]:
        one_of_each_prompt = {row // responses: row for row in islice(rows, SHOWN * responses)}
        chosen = islice(one_of_each_prompt.values(), SHOWN)
        return [shown_pair(pairs[row], note=verdicts[row].reason) for row in chosen]

    return Contest(
        **vars(tally(judgments, responses)),
        pairs=counted(judgments.states),
        length_controlled=length_controlled(pairs, judgments),
        identical=judgments.count(PairState.IDENTICAL),
        longer=int((ours > theirs).sum()),
        shorter=int((ours < theirs).sum()),
        unjudged=len(pairs) - len(shares),
        missing=len(missing),
        hesitant=sum((verdicts[row].confidence or 1) < HESITANT for row in shares),
        best=shown(row for row in reversed(ranked) if shares[row] > 0.5),
        worst=shown(row for row in ranked if shares[row] < 0.5),
        unread=shown(missing),
    )
