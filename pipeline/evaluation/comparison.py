"""Models against a baseline, on prompts that none of them was trained on."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import compress, islice
from typing import Any

import numpy as np

from pipeline.console import say
from pipeline.data.conversations import Conversations, path_of
from pipeline.data.group import Group
from pipeline.data.reading import groups_in
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.engine.source import ModelSource
from pipeline.errors import UserError, Waiting
from pipeline.evaluation import statistics, tasks
from pipeline.evaluation.answers import PERPLEXITY_TOKENS, answer, fingerprint, perplexity
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.judging import (
    Judge,
    Shares,
    by_scores,
    choose_judge,
    each_score,
    how_to_vote,
    journalled,
    same,
)
from pipeline.evaluation.prompts import PromptedModel, prompt_corpus
from pipeline.evaluation.publishing import lineage, publish, short_names, shown_pair
from pipeline.evaluation.statistics import known_mean, lead
from pipeline.evaluation.verdict import verdict
from pipeline.hashing import digest
from pipeline.judges.rewards import find_reward
from pipeline.outputs.identity import as_recorded, paired_digest
from pipeline.outputs.output import Output, trained_prompts
from pipeline.outputs.workspace import Workspace, stored_records
from pipeline.settings.inference import EvalSettings
from pipeline.tokenization.messages import answer_text
from pipeline.training.inputs import Data, claimed

SHOWN = 5  # best and worst samples of each model


def unseen_prompts(data: Data, models: Sequence[PromptedModel], settings: EvalSettings) -> tuple[list[Group], int]:
    """One prompt for each conversation, so that they are independent; and how many were trained on."""
    corpus = prompt_corpus(data, models, settings)
    say(corpus.stats.summary())
    trained = corpus.conversations.within(trained_prompts(model.source.output for model in models))
    fresh = corpus.select(~trained)
    groups: list[Group] = []
    for example in fresh.select(np.unique(fresh.keys, return_index=True)[1]):
        if example.group and all(model.prompt(example.group) for model in models):
            groups.append(example.group)
            if len(groups) == settings.max_prompts:
                break
    if not groups:
        cause = f"the models were trained on {trained.sum():,} of {len(corpus):,}"
        if len(fresh):
            cause += ", and cannot all read the rest"
        raise UserError(f"No prompt is left: {cause}. Give new ones.")
    left_out = f" {trained.sum():,} that a model was trained on are left out." if trained.any() else ""
    say(f"Comparing on {len(groups):,} prompts.{left_out}")
    return groups, int(trained.sum())


def contest(pairs: Sequence[Group], shares: Shares, margins: Sequence[float]) -> dict[str, Any]:
    """The win rate's figures, and the pairs that the first model won and lost most clearly."""
    judged = [
        (share, margin, pair) for share, margin, pair in zip(shares, margins, pairs, strict=True) if share is not None
    ]
    wins = [share for share, _, _ in judged]
    model_lengths, baseline_lengths = (
        [len(answer_text(pair.responses[side].message)) for _, _, pair in judged] for side in (0, 1)
    )
    controlled = statistics.length_controlled(wins, model_lengths, baseline_lengths)
    ranked = sorted(judged, key=lambda row: row[:2])
    return {
        "win_rate": asdict(statistics.proportion(wins)),
        "length_controlled": controlled and asdict(controlled),
        "wins": sum(share > 0.5 for share in wins),
        "ties": wins.count(0.5),
        "losses": sum(share < 0.5 for share in wins),
        "identical": sum(same(pair) for _, _, pair in judged),
        "longer": sum(a > b for a, b in zip(model_lengths, baseline_lengths, strict=True)),
        "shorter": sum(a < b for a, b in zip(model_lengths, baseline_lengths, strict=True)),
        "unjudged": len(pairs) - len(judged),
        "best": [shown_pair(pair) for share, _, pair in ranked[::-1][:SHOWN] if share > 0.5],
        "worst": [shown_pair(pair) for share, _, pair in ranked[:SHOWN] if share < 0.5],
    }


def judge_pairs(judge: Judge, pairs: Sequence[Group], names: Sequence[str], scores: Sequence[Shares]) -> Shares:
    """The share of each pair that its first response wins. Equal answers tie, whatever the judge says."""
    shares = judge.compare(pairs, names) if judge.compare else by_scores(*scores)
    return [0.5 if same(pair) and share is not None else share for pair, share in zip(pairs, shares, strict=True)]


def counted(judge: Judge, name: str, pairs: Sequence[Group], shares: Shares) -> Shares:
    """The shares that count towards the win rate.

    Pairs of equal answers tie without a judge. Counting them all while only a few other pairs are judged would pull
    the rate towards a draw, so they count in the same proportion as the others have been judged.
    """
    contested = [share for pair, share in zip(pairs, shares, strict=True) if not same(pair)]
    if all(share is None for share in (contested if contested and not judge.scores else shares)):
        if judge.kind == "people":
            raise Waiting(
                f"{len(contested):,} blind pairs with answers of {name} wait in {judge.name}. {how_to_vote(judge)}"
            )
        raise UserError(f"The judge {judge.name} gave no usable answer for any pair. Check it on one by hand.")
    if judge.scores or not contested:
        return shares
    equal = [index for index, pair in enumerate(pairs) if same(pair)]
    surplus = set(equal[round(len(equal) * (1 - contested.count(None) / len(contested))) :])
    return [None if index in surplus else share for index, share in enumerate(shares)]


def held_out_texts(text: Data, groups: Sequence[Group], sources: Sequence[ModelSource]) -> list[str]:
    """The start of the text for perplexity, less what a model was trained on."""
    seen, texts = trained_prompts(source.output for source in sources), list[str]()
    given = groups_in(text.entries()) if text.sources else iter(groups)
    while len(texts) < PERPLEXITY_TOKENS and (chunk := list(islice(given, PERPLEXITY_TOKENS))):
        trained = Conversations.of(map(path_of, chunk)).within(seen if text.sources else Conversations())
        texts += [group.text for group in compress(chunk, ~trained)]
    if not (texts := texts[:PERPLEXITY_TOKENS]):
        raise UserError("--text holds no text that the models were not trained on. Give other text, or leave it out.")
    return texts


def compare(settings: EvalSettings, world: World) -> Output:
    models = PromptedModel.named([str(settings.baseline), *settings.model], settings)
    sources, continues = [model.source for model in models], models[0].chat.continues_text
    data, text = Data(settings.data, "prompts", world), Data(settings.text, "prompts", world)
    loader, journal = ModelLoader(settings, world), Journal(world, settings.checkpoint_every)
    measures = [find_reward(name, settings.trust_remote_code, continues) for name in settings.measure]
    manager = tasks.find_tasks(settings, world) if settings.tasks else None
    groups, trained = unseen_prompts(data, models, settings)
    texts = held_out_texts(text, groups, sources)
    collection = "eval-" + digest([fingerprint(model, loader) for model in models], settings.seed)[:12]
    judge = choose_judge(settings, continues, collection, loader, journal)
    hashes = {
        "baseline": sources[0].identity,
        "model": [source.identity for source in sources[1:]],
        "template": digest([model.chat.template for model in models]),
        "data": data.hashes,
        "text": text.hashes,
        "judge": None if judge.kind == "people" else paired_digest(judge.identity),
        "votes": digest(judge.identity) if judge.kind == "people" else None,
        "measure": [measure.identity for measure in measures],
        "task_folder": tasks.task_files(settings),
    }
    recorded, record = as_recorded("eval", settings, hashes, world.once(lambda: stored_records(settings.out)), "votes")
    if recorded is not settings:  # the folder's report was made with other defaults, which it keeps
        return compare(recorded, world)
    workspace = Workspace(settings.out, record, settings.overwrite, renewable="votes")
    with claimed(workspace, sources, world) as folder:
        if isinstance(folder, Output):
            return folder
        names = short_names([source.name for source in sources])
        benchmarks = tasks.run_all(models, settings, manager, world)
        all_answers = [answer(model, models[0], groups, settings.seed, loader, journal) for model in models]
        scores = [
            each_score(judge.scores, groups, answers.responses) if judge.scores else [] for answers in all_answers
        ]
        paired = [
            [
                replace(group, responses=two)
                for group, *two in zip(groups, answers.responses, all_answers[0].responses, strict=True)
            ]
            for answers in all_answers[1:]
        ]
        # Judge every model's pairs first: `counted` raises if votes are missing, and people should get all at once.
        judged = [
            judge_pairs(judge, pairs, [name, names[0]], [model_scores, scores[0]])
            for pairs, name, model_scores in zip(paired, names[1:], scores[1:], strict=True)
        ]
        judged = [
            counted(judge, name, pairs, shares) for name, pairs, shares in zip(names[1:], paired, judged, strict=True)
        ]
        labels = short_names([measure.name for measure in measures])
        scorers = {label: journalled(measure, loader, journal) for label, measure in zip(labels, measures, strict=True)}
        rows: list[dict[str, Any]] = [
            {"name": name, "path": model.source.name, "reward": known_mean(model_scores), **answers.figures()}
            | {"perplexity": perplexity(model, texts, loader, journal)}
            | {
                "measures": {
                    key: known_mean(each_score(scorer, groups, answers.responses)) for key, scorer in scorers.items()
                }
            }
            | {"tasks": marks, "lengths": [len(response.tokens) for response in answers.responses]}
            for name, model, answers, model_scores, marks in zip(
                names, models, all_answers, scores, benchmarks, strict=True
            )
        ]
        for row, source, model_scores, pairs, shares in zip(
            rows[1:], sources[1:], scores[1:], paired, judged, strict=True
        ):
            margins = [lead(a or 0, b or 0) for a, b in zip(model_scores, scores[0], strict=True)] or [0.0] * len(pairs)
            row |= contest(pairs, shares, margins) | {"trained_against_judge": judge.trained(source)}
            row |= verdict(row, rows[0], judge.kind)
        report = {
            "kind": "comparison",
            "judge": {"kind": judge.kind, "name": judge.name},
            "prompts": len(groups),
            "trained_on": trained,
            "unlisted": [name for name, source in zip(names, sources, strict=True) if not source.output],
            "data": data.described(),
            "text": text.described(),
            "sampling": {key: getattr(models[0].decoding, key) for key in ("temperature", "top_p", "max_new_tokens")}
            | {"seed": settings.seed},
            "baseline": rows[0],
            "models": rows[1:],
            "lineage": lineage(sources),
        }
        waiting = [how_to_vote(judge)] if judge.kind == "people" and any(row["unjudged"] for row in rows[1:]) else []
        samples = [
            {
                "prompt": group.prompt,
                "responses": {
                    name: answer_text(answers.responses[i].message)
                    for name, answers in zip(names, all_answers, strict=True)
                },
            }
            | {
                "scores": {
                    name: model_scores[i] for name, model_scores in zip(names, scores, strict=True) if model_scores
                }
            }
            | {"shares": {name: shares[i] for name, shares in zip(names[1:], judged, strict=True)}}
            for i, group in enumerate(groups)
        ]
        return world.once(lambda: publish(workspace, folder, settings, report, samples, waiting))
