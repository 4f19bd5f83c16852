"""One model against the baseline, as the judge sees it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean

from scipy.stats import binom

from pipeline.console import Json, excerpt
from pipeline.data.group import Group
from pipeline.errors import UserError, Waiting
from pipeline.evaluation.judging import TIE, Judge, Shares, by_scores, how_to_vote, same
from pipeline.evaluation.shown import shown_pair
from pipeline.judges.verdicts import Verdict
from pipeline.statistics import estimates
from pipeline.tokenization.messages import answer_text

SHOWN = 5  # best and worst samples of each model
HESITANT = 0.55  # a chat judge's confidence, below which it has hardly chosen
# A comparison without a judge has these keys too.
UNJUDGED: Json = dict.fromkeys(("win_rate", "length_controlled", "wins", "ties", "losses", "longer", "shorter"))
UNJUDGED |= {"unjudged": 0, "hesitant": 0, "best": [], "worst": [], "unread": [], "trained_against_judge": False}


def judge_pairs(judge: Judge, pairs: Sequence[Group], names: Sequence[str], scores: Sequence[Shares]) -> list[Verdict]:
    """Equal answers tie, whatever the judge says."""
    verdicts = judge.compare(pairs, names) if judge.compare else list(map(Verdict, by_scores(*scores)))
    return [
        TIE if same(pair) and verdict.share is not None else verdict
        for pair, verdict in zip(pairs, verdicts, strict=True)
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
            raise Waiting(
                f"{len(contested):,} blind pairs with answers of {name} wait in {judge.name}. {how_to_vote(judge)}"
            )
        cause = excerpt(contested[0].reason, 300) if contested and contested[0].reason else "Check it on one by hand."
        raise UserError(f"The judge {judge.name} gave no usable answer for any pair. {cause}")
    if judge.scores or not contested:
        return verdicts
    equal = [index for index, pair in enumerate(pairs) if same(pair)]
    surplus = set(equal[round(len(equal) * (1 - missing / len(contested))) :])
    return [replace(verdict, share=None) if index in surplus else verdict for index, verdict in enumerate(verdicts)]


def tally(shares: Sequence[float]) -> Json:
    return {
        "win_rate": asdict(estimates.proportion(shares)) if shares else None,
        "wins": sum(share > 0.5 for share in shares),
        "ties": sum(share == 0.5 for share in shares),
        "losses": sum(share < 0.5 for share in shares),
    }


def clustered_win_rate(verdicts: Sequence[Verdict], clusters: Sequence[int]) -> Json:
    """The prompts of a cluster weigh as one."""
    shares = defaultdict(list)
    for verdict, cluster in zip(verdicts, clusters, strict=True):
        if verdict.share is not None:
            shares[cluster].append(verdict.share)
    rate = estimates.proportion(list(map(fmean, shares.values())))
    return asdict(rate) | {"count": sum(map(len, shares.values()))}


def verdict_risk(counts: Json) -> float:
    """How often an equal model with as many ties would be called worse. One that is surely better runs no such risk."""
    if not counts["win_rate"] or counts["win_rate"]["low"] > 0.5:
        return 0.0
    decided, ties = counts["wins"] + counts["losses"], [0.5] * counts["ties"]

    def escapes(wins: int) -> bool:
        return estimates.proportion([1.0] * wins + [0.0] * (decided - wins) + ties).high >= 0.5

    return float(binom.cdf(bisect_left(range(decided + 1), True, key=escapes) - 1, decided, 0.5))


def contest(pairs: Sequence[Group], verdicts: Sequence[Verdict], margins: Sequence[float]) -> Json:
    """The win rate's figures, and the pairs that the first model won and lost most clearly."""
    judged = [
        (verdict.share, margin, pair, verdict)
        for verdict, margin, pair in zip(verdicts, margins, pairs, strict=True)
        if verdict.share is not None
    ]
    shares = [share for share, *_ in judged]
    model_lengths, baseline_lengths = (
        [len(answer_text(pair.responses[side].message)) for _, _, pair, _ in judged] for side in (0, 1)
    )
    controlled = estimates.length_controlled(shares, model_lengths, baseline_lengths)
    ranked = [(share, pair, verdict.reason) for share, _, pair, verdict in sorted(judged, key=lambda row: row[:2])]
    unread = [(pair, verdict) for pair, verdict in zip(pairs, verdicts, strict=True) if verdict.share is None]
    return tally(shares) | {
        "length_controlled": controlled and asdict(controlled),
        "identical": sum(same(pair) for _, _, pair, _ in judged),
        "longer": sum(a > b for a, b in zip(model_lengths, baseline_lengths, strict=True)),
        "shorter": sum(a < b for a, b in zip(model_lengths, baseline_lengths, strict=True)),
        "unjudged": len(pairs) - len(judged),
        "hesitant": sum((verdict.confidence or 1) < HESITANT for *_, verdict in judged),
        "best": [shown_pair(pair, note=reason) for share, pair, reason in ranked[::-1][:SHOWN] if share > 0.5],
        "worst": [shown_pair(pair, note=reason) for share, pair, reason in ranked[:SHOWN] if share < 0.5],
        "unread": [shown_pair(pair, note=verdict.reason) for pair, verdict in unread if verdict.reason][:SHOWN],
    }
