"""One model against the baseline, as the judge sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from pipeline.console import excerpt
from pipeline.data.group import Group
from pipeline.errors import UserError, Waiting
from pipeline.evaluation.changes import SHOWN
from pipeline.evaluation.judging import Judge, Shares
from pipeline.evaluation.report.phrases import how_to_vote
from pipeline.evaluation.report.shown import shown_pair
from pipeline.judges.verdicts import Verdict
from pipeline.outputs.report import Contest, ShownPair, WinCounts
from pipeline.statistics import estimates
from pipeline.tokenization.messages import answer_text

HESITANT = 0.55  # a chat judge's confidence, below which it has hardly chosen
TIE = Verdict(0.5)


def same(pair: Group) -> bool:
    return answer_text(pair.responses[0].message) == answer_text(pair.responses[1].message)


def judge_pairs(judge: Judge, pairs: Sequence[Group], names: Sequence[str], scores: Sequence[Shares]) -> list[Verdict]:
    """Equal answers tie, whatever the judge says."""
    if judge.compare:
        verdicts = iter(judge.compare([pair for pair in pairs if not same(pair)], names))
        return [TIE if same(pair) else next(verdicts) for pair in pairs]
    return [
        Verdict(None) if a is None or b is None else TIE if a == b or same(pair) else Verdict(float(a > b))
        for pair, a, b in zip(pairs, *scores, strict=True)
    ]


def counted(judge: Judge, name: str, pairs: Sequence[Group], verdicts: list[Verdict]) -> list[Verdict]:
    """The verdicts that count towards the win rate.

    Pairs of equal answers tie without a judge. Counting them all while only a few other pairs are judged would pull
    the rate towards a draw, so they count in the same proportion as the others have been judged.
    """
    contested = [verdict for pair, verdict in zip(pairs, verdicts, strict=True) if not same(pair)]
    missing = sum(verdict.share is None for verdict in contested)
    if all(verdict.share is None for verdict in (contested if contested and not judge.scores else verdicts)):
        if judge.kind == "people":
            waiting = f"{len(contested):,} blind pairs with answers of {name} wait in {judge.name}."
            raise Waiting(f"{waiting} {how_to_vote(judge.name)}")
        cause = excerpt(contested[0].reason, 300) if contested and contested[0].reason else "Check it on one by hand."
        raise UserError(f"The judge {judge.name} gave no usable answer for any pair. {cause}")
    if judge.scores or not contested:
        return verdicts
    equal = [index for index, pair in enumerate(pairs) if same(pair)]
    surplus = set(equal[round(len(equal) * (1 - missing / len(contested))) :])
    return [replace(verdict, share=None) if index in surplus else verdict for index, verdict in enumerate(verdicts)]


def tally(shares: Sequence[float]) -> WinCounts:
    return WinCounts(
        win_rate=estimates.proportion(shares) if shares else None,
        wins=sum(share > 0.5 for share in shares),
        ties=sum(share == 0.5 for share in shares),
        losses=sum(share < 0.5 for share in shares),
    )


def verdict_risk(counts: WinCounts) -> float:
    """How often an equal model with as many ties would be called worse. One that is surely better runs no such risk."""
    if not counts.win_rate or counts.win_rate.low > 0.5:
        return 0.0
    return estimates.false_loss_risk((counts.wins or 0) + (counts.losses or 0), counts.ties or 0)


def contest(
    pairs: Sequence[Group], verdicts: Sequence[Verdict], margins: Sequence[float], clusters: Sequence[int]
) -> Contest:
    """The prompts of a cluster weigh as one in the win rate. `margins` say which wins and losses are the clearest."""
    shares = {row: verdict.share for row, verdict in enumerate(verdicts) if verdict.share is not None}
    rate = estimates.proportion(estimates.cluster_means((clusters[row], share) for row, share in shares.items()))
    counts = replace(tally(list(shares.values())), win_rate=replace(rate, count=len(shares)))
    ours, theirs = ([len(answer_text(pairs[row].responses[side].message)) for row in shares] for side in (0, 1))
    ranked = sorted(shares, key=lambda row: (shares[row], margins[row]))

    def shown(rows: Iterable[int]) -> list[ShownPair]:
        return [shown_pair(pairs[row], note=verdicts[row].reason) for row in islice(rows, SHOWN)]

    return Contest(
        **vars(counts),
        length_controlled=estimates.length_controlled(list(shares.values()), ours, theirs),
        identical=sum(same(pairs[row]) for row in shares),
        longer=sum(a > b for a, b in zip(ours, theirs, strict=True)),
        shorter=sum(a < b for a, b in zip(ours, theirs, strict=True)),
        unjudged=len(pairs) - len(shares),
        hesitant=sum((verdicts[row].confidence or 1) < HESITANT for row in shares),
        best=shown(row for row in reversed(ranked) if shares[row] > 0.5),
        worst=shown(row for row in ranked if shares[row] < 0.5),
        unread=shown(row for row, verdict in enumerate(verdicts) if verdict.share is None and verdict.reason),
    )
