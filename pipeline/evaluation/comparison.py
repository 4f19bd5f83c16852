"""Models against a baseline, on prompts that none of them was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from pipeline.console import Json, say
from pipeline.data.columns import plain_name
from pipeline.data.conversations import Conversations, trained_on
from pipeline.data.group import Group, instructed
from pipeline.data.stats import DataStats
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.models import AnyModel, PromptedModel, find_models, local_models, served_models
from pipeline.errors import UserError
from pipeline.evaluation import tasks
from pipeline.evaluation.answers import ModelAnswers, answer, answer_seeds, fingerprint
from pipeline.evaluation.changes import Figure
from pipeline.evaluation.contest import UNJUDGED, clustered_win_rate, contest, counted, judge_pairs, verdict_risk
from pipeline.evaluation.copying import copied_runs
from pipeline.evaluation.figures import AnswerFigures
from pipeline.evaluation.findings import findings
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.judging import Judge, Shares, choose_judge, each_score, how_to_vote, journalled, same
from pipeline.evaluation.measures import DIRECTIONS, find_measures, matched_sets
from pipeline.evaluation.perplexity import held_out_texts, perplexity_figure, read_texts
from pipeline.evaluation.prompts import common_system_prompt, model_names, prompt_corpus, system_prompts_of
from pipeline.evaluation.publishing import lineage, publish
from pipeline.evaluation.served import described, require_text_rewards, served_notes, served_replies
from pipeline.evaluation.slices import find_slices
from pipeline.evaluation.task_scores import task_figures, task_marks
from pipeline.evaluation.verdict import verdict
from pipeline.hashing import digest
from pipeline.judges.criteria import read_rubric
from pipeline.judges.verdicts import Verdict
from pipeline.outputs.identity import paired_digest
from pipeline.outputs.output import Output, read_output, trained_prompts
from pipeline.running.claiming import identify, open_run
from pipeline.running.inputs import Data
from pipeline.sampling.batching import chunk_size
from pipeline.sampling.served import ServedModel
from pipeline.settings.inference import EvalSettings
from pipeline.statistics.vetoes import known_mean, lead
from pipeline.tokenization.messages import answer_text


def unseen_prompts(
    data: Data, models: Sequence[AnyModel], seen: Conversations, columns: Sequence[str], settings: EvalSettings
) -> tuple[list[Group], int]:
    """One prompt for each conversation, so that they are independent; and how many were trained on."""
    corpus, system_prompt = prompt_corpus(data, models, settings), settings.system_prompt
    read = set(map(plain_name, columns))
    unread = {name: None for name in corpus.stats.unread if plain_name(name) not in read}
    say(replace(corpus.stats, unread=unread).summary())
    trained = corpus.trained_on(seen)
    if system_prompts := system_prompts_of(
        [model.source for model in local_models(models)], system_prompt
    ):  # the corpus is for one model alone
        trained |= trained_on(lambda: (example.group for example in corpus if example.group), seen, system_prompts)
    fresh = corpus.select(~trained)
    groups: list[Group] = []
    for example in fresh.select(np.unique(fresh.keys, return_index=True)[1]):
        group = example.group and instructed(example.group, system_prompt)
        if group and all(model.takes(group) for model in models):
            groups.append(group)
            if len(groups) == settings.max_prompts:
                break
    count = int(trained.sum())
    if not groups:
        cause = f"the models were trained on {count:,} of {len(corpus):,}"
        if len(fresh):
            cause += ", and cannot all read the rest"
        raise UserError(f"No prompt is left: {cause}. Give new ones.")
    left_out = f" {count:,} that a model was trained on are left out." if count else ""
    say(f"Comparing on {len(groups):,} prompts.{left_out}")
    return groups, count


class Comparison:
    """Making one checks every input, and loads no weights. Every list by model starts with the baseline."""

    def __init__(self, settings: EvalSettings, world: World) -> None:
        self.settings, self.world = settings, world
        self.models = models = find_models([settings.baseline or "", *settings.model], settings)
        self.local, self.served, self.names = local_models(models), served_models(models), model_names(models)
        self.sources = [model.source for model in self.local]
        continues = not self.served and self.local[0].chat.continues_text
        self.length_unit = "characters" if self.served else "tokens"
        if self.served:
            require_text_rewards(settings)
        self.data, self.text = Data(settings.data, "prompts", world), Data(settings.text, "prompts", world)
        self.copied_from = Data(settings.copied_from, "groups", world)
        self.loader = ModelLoader(settings, world)
        self.journal = Journal(world, settings.checkpoint_every or chunk_size(world))
        self.measures = find_measures(settings, continues)
        self.manager = tasks.find_tasks(settings, world) if settings.tasks else None
        self.seen = trained_prompts(source.output for source in self.sources)
        gaps = dict.fromkeys(measure.options["gap"] for measure in self.measures if "gap" in measure.options)
        self.asking = settings.model_copy(
            update={"system_prompt": common_system_prompt(models) or settings.system_prompt}
        )
        self.groups, self.trained = unseen_prompts(self.data, models, self.seen, [*settings.by, *gaps], self.asking)
        self.texts = held_out_texts(self.text, self.groups, self.seen)
        self.slices = find_slices(self.groups, settings.by)
        matched = [rows for column in gaps for rows in matched_sets(self.groups, column)]
        self.seeds = answer_seeds(self.groups, settings.seed, matched)
        collection = "eval-" + digest([fingerprint(model, self.loader) for model in models], settings.seed)[:12]
        self.judge = choose_judge(settings, continues, collection, self.loader, self.journal)

    def votes(self) -> str | None:
        """A hash that changes when the judge may have more to say, which makes a finished report out of date."""
        if self.judge and self.judge.kind == "people":
            return digest(self.judge.identity)
        earlier = self.world.once(lambda: read_output(self.settings.out)) if self.settings.endpoint else None
        if not earlier:
            return None
        votes: str | None = earlier.manifest["identity"].get("votes")
        return digest(votes) if any(model.get("unjudged") for model in earlier.results.get("models", ())) else votes

    def hashes(self) -> Json:
        settings, judge = self.settings, self.judge
        return {
            "baseline": self.models[0].identity,
            "model": [model.identity for model in self.models[1:]],
            "template": digest([model.template for model in self.models]),
            "data": self.data.hashes,
            "text": self.text.hashes,
            "copied_from": self.copied_from.hashes,
            "judge": paired_digest(judge.identity) if judge and judge.kind != "people" else None,
            "votes": self.votes(),
            "rubric": settings.rubric and digest(read_rubric(settings.rubric)),
            "task_folder": tasks.task_files(settings),
        } | {
            setting: [measure.identity for measure in self.measures if measure.direction == direction]
            for setting, direction in DIRECTIONS.items()
        }

    def answers(self) -> list[ModelAnswers]:
        """Served models go first, since a prompt that a server refuses is left out for all."""
        seeded = list(zip(self.groups, self.seeds, strict=True))
        kept, replies = served_replies(self.served, seeded, self.journal, self.settings.max_skipped)
        if len(kept) < len(seeded):
            self.groups, self.seeds = [self.groups[row] for row in kept], [self.seeds[row] for row in kept]
            self.slices = find_slices(self.groups, self.settings.by)
        return [
            ModelAnswers([reply.response for reply in replies[model]], None, described(model, replies[model]))
            if isinstance(model, ServedModel)
            else answer(model, self.models[0], self.groups, self.seeds, self.loader, self.journal)
            for model in self.models
        ]

    def clustered(self, figures: Sequence[Figure]) -> list[Figure]:
        """Answers that were drawn from the same seed are not independent."""
        return [replace(figure, clusters=self.seeds) for figure in figures]

    def pairs(self, answers: Sequence[ModelAnswers], model: int) -> list[Group]:
        sides = zip(self.groups, answers[model].responses, answers[0].responses, strict=True)
        return [replace(group, responses=two) for group, *two in sides]

    def verdicts(self, judge: Judge, answers: Sequence[ModelAnswers], scores: Sequence[Shares]) -> list[list[Verdict]]:
        """For each model but the baseline."""
        names, paired = self.names, {model: self.pairs(answers, model) for model in range(1, len(answers))}
        # Judge every model's pairs first: `counted` raises if votes are missing, and people should get all at once.
        judged = {
            model: judge_pairs(judge, pairs, [names[model], names[0]], [scores[model], scores[0]])
            for model, pairs in paired.items()
        }
        return [counted(judge, names[model], pairs, judged[model]) for model, pairs in paired.items()]

    def measure(self, figures: AnswerFigures) -> list[Figure]:
        found = []
        for measure in self.measures:
            scorer = journalled(measure.reward, self.loader, self.journal)
            scores = [each_score(scorer, self.groups, answers.responses) for answers in figures.answers]
            found.append(figure := figures.measured(measure, scores))
            for name, values in zip(self.names[1:], figure.values[1:], strict=True):
                if measure.direction and all(None in two for two in zip(values, figure.values[0], strict=True)):
                    raise UserError(
                        f"{measure.name} has no value for both {name} and {self.names[0]} on any prompt, so it "
                        "cannot show a loss. Give prompts that it applies to, or drop it."
                    )
        return found

    def copying(self, figures: AnswerFigures) -> Figure:
        def search() -> list[list[tuple[str, ...] | None]]:
            stats = DataStats("groups")
            source = (group for group, _ in stats.select(self.copied_from.entries(), lambda _: None))
            found = copied_runs(self.groups, [answers.responses for answers in figures.answers], source)
            stats.require_enough(self.settings.max_skipped)
            say(f"--copied-from: {stats.summary()}")
            return found

        return figures.copying(self.world.once(search))

    def contests(
        self, answers: Sequence[ModelAnswers], scores: Sequence[Shares], judged: list[list[Verdict]]
    ) -> list[Json]:
        """For each model but the baseline."""
        if not self.judge:
            identical = (sum(map(same, self.pairs(answers, model))) for model in range(1, len(answers)))
            return [UNJUDGED | {"identical": count} for count in identical]
        rows = []
        for model, verdicts in enumerate(judged, 1):
            margins = [lead(a or 0, b or 0) for a, b in zip(scores[model], scores[0], strict=True)]
            row = contest(self.pairs(answers, model), verdicts, margins or [verdict.lead for verdict in verdicts])
            if len(set(self.seeds)) < len(self.seeds):
                row["win_rate"] = clustered_win_rate(verdicts, self.seeds)
            trained = isinstance(rival := self.models[model], PromptedModel) and self.judge.trained(rival.source)
            rows.append(row | {"trained_against_judge": trained})
        return rows

    def setup(self) -> Json:
        """What was compared, and how."""
        judge, rubric = self.judge, self.settings.rubric
        sampling = self.settings.model_dump(include={"temperature", "top_p", "seed"})
        listed = [isinstance(model, PromptedModel) and model.source.output for model in self.models]
        return {
            "kind": "comparison",
            "judge": {
                "kind": judge and judge.kind,
                "name": judge and judge.name,
                "rubric": rubric and read_rubric(rubric),
            },
            "length": self.settings.length,
            "length_unit": self.length_unit,
            "prompts": len(self.groups),
            "trained_on": self.trained,
            "unlisted": [name for name, output in zip(self.names, listed, strict=True) if not output],
            "data": self.data.described(),
            "text": self.text.described(),
            "copied_from": self.copied_from.described(),
            "sampling": sampling | {"max_new_tokens": self.models[0].max_new_tokens},
            "lineage": lineage(self.sources),
        }

    def samples(
        self,
        answers: Sequence[ModelAnswers],
        scores: Sequence[Shares],
        judged: list[list[Verdict]],
        measured: list[Figure],
    ) -> list[Json]:
        names, verdicts = self.names, dict(zip(self.names[1:], judged, strict=False))
        return [
            {
                "prompt": group.prompt,
                "responses": {
                    name: answer_text(model.responses[row].message) for name, model in zip(names, answers, strict=True)
                },
                "scores": {name: model[row] for name, model in zip(names, scores, strict=True) if model},
                "shares": {name: model[row].share for name, model in verdicts.items()},
                "reasons": {name: model[row].reason for name, model in verdicts.items() if model[row].reason},
                "measures": {
                    figure.name: {name: values[row] for name, values in zip(names, figure.values, strict=True)}
                    for figure in measured
                },
            }
            for row, group in enumerate(self.groups)
        ]

    def run(self) -> tuple[Json, list[Json]]:
        """The report, and its samples."""
        settings, models, judge = self.settings, self.models, self.judge
        loader, journal = self.loader, self.journal

        # 1. Benchmarks go first, since they load the models in a layout of their own.
        benchmarks, questions = tasks.run_all(models, self.asking, self.manager, self.seen, self.world)

        # 2. Every model answers, and the judge compares.
        answers, groups = self.answers(), self.groups
        scorer = judge.scores if judge else None
        scores = [each_score(scorer, groups, model.responses) if scorer else [] for model in answers]
        judged = self.verdicts(judge, answers, scores) if judge else []
        contests = self.contests(answers, scores, judged)

        # 3. Every other figure is measured.
        of_answers = AnswerFigures(groups, answers)
        measured = self.measure(of_answers)
        copying = [self.copying(of_answers)] if settings.copied_from else []
        limit = min((model.room + model.max_new_tokens for model in self.local), default=0)
        passages = [read_texts(model, self.texts, limit, loader, journal) for model in models]
        rewards = [Figure("reward", scores, 0, "Judge's mean score", ".3f")] if scorer else []
        sliced = self.clustered([*measured, *copying])
        figures = [*self.clustered(rewards), *sliced, *task_figures(benchmarks)]
        figures += self.clustered(of_answers.of_every_report(self.length_unit))
        if isinstance(models[0], PromptedModel):
            figures.append(perplexity_figure(passages, models[0], bool(settings.text)))

        # 4. All changes are tested together.
        shares: list[Shares] = [[0.5] * len(groups), *([each.share for each in verdicts] for verdicts in judged)]
        wins = Figure("win rate", shares, 1, clusters=self.seeds, examples=of_answers.example) if judge else None
        found = findings(figures, self.slices, wins, sliced, fmean(map(verdict_risk, contests)))

        rows = [
            {"name": name, "path": str(models[model].name), "reward": known_mean(scores[model])}
            | answers[model].figures(self.length_unit)
            | {
                "perplexity": passages[model].perplexity,
                "copied": known_mean(copying[0].values[model]) if copying else None,
                "measures": {
                    measure.name: known_mean(figure.values[model])
                    for measure, figure in zip(self.measures, measured, strict=True)
                },
                "tasks": task_marks(benchmarks[model]),
                "lengths": answers[model].lengths(self.length_unit),
            }
            for model, name in enumerate(self.names)
        ]
        report = self.setup() | {"task_questions": questions, "baseline": rows[0]}
        if self.served:
            report["served_notes"] = served_notes(rows)
        compared = [row | judgment | changes for row, judgment, changes in zip(rows[1:], contests, found, strict=True)]
        report["models"] = [row | verdict(row, report) for row in compared]
        return report, self.samples(answers, scores, judged, sliced)


def compare(settings: EvalSettings, world: World) -> Output:
    comparison = Comparison(settings, world)
    recorded, _ = identify("eval", settings, comparison.hashes(), world, "votes")
    if recorded is not settings:  # the folder's report was made with other defaults, which decide its answers
        settings, comparison = recorded, Comparison(recorded, world)
    hashes = comparison.hashes()
    with open_run("eval", settings, world, hashes=hashes, models=comparison.sources, renewable="votes") as run:
        if run.finished:
            return run.finished
        report, samples = comparison.run()
        judge, notes = comparison.judge, list(report.get("served_notes", ()))
        if judge and any(model["unjudged"] for model in report["models"]):
            if judge.kind == "people":
                notes.append(how_to_vote(judge))
            elif settings.endpoint:
                notes.append("The same command asks the judge again about the pairs that have no judgment.")
        return world.once(lambda: publish(run.workspace, run.folder, settings, report, samples, notes))
