"""Models against a baseline, on prompts that none of them was trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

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
from pipeline.evaluation.contest import contest, counted, judge_pairs, same
from pipeline.evaluation.copying import copied_runs
from pipeline.evaluation.figures import AnsweredPrompts
from pipeline.evaluation.findings import with_findings
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.judging import Judge, Shares, choose_judge, journalled
from pipeline.evaluation.measures import DIRECTIONS, Measure, find_measures, matched_sets
from pipeline.evaluation.perplexity import held_out_texts, perplexity_figure, read_texts
from pipeline.evaluation.prompts import common_system_prompt, model_names, prompt_corpus, system_prompts_of
from pipeline.evaluation.report.publishing import lineage, publish
from pipeline.evaluation.report.verdict import with_verdict
from pipeline.evaluation.served import described, require_text_rewards, served_notes, served_replies
from pipeline.evaluation.slices import find_slices
from pipeline.evaluation.task_scores import task_figure, task_marks
from pipeline.hashing import digest
from pipeline.judges.criteria import read_rubric
from pipeline.judges.verdicts import Verdict
from pipeline.outputs.output import Output, read_output, trained_prompts
from pipeline.outputs.report import ComparedModel, ComparisonReport, Contest, ModelFigures, NamedJudge, read_report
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
    corpus = prompt_corpus(data, models, settings)
    read = set(map(plain_name, columns))
    unread = {name: None for name in corpus.stats.unread if plain_name(name) not in read}
    say(replace(corpus.stats, unread=unread).summary())
    trained = corpus.trained_on(seen)
    # The corpus knows one model's system prompt, and the others may have been trained under their own.
    if system_prompts := system_prompts_of([model.source for model in local_models(models)], settings.system_prompt):
        trained |= trained_on(lambda: (example.group for example in corpus if example.group), seen, system_prompts)
    fresh = corpus.select(~trained)
    groups: list[Group] = []
    for example in fresh.select(np.unique(fresh.keys, return_index=True)[1]):
        group = example.group and instructed(example.group, settings.system_prompt)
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


class ModelComparison:
    """Making one checks every input, and loads no weights. Every list by model starts with the baseline."""

    def __init__(self, settings: EvalSettings, world: World) -> None:
        self.settings = settings
        self.world = world
        self.loader = ModelLoader(settings, world)
        self.journal = Journal(world, settings.checkpoint_every or chunk_size(world))

        self.models = models = find_models([settings.baseline or "", *settings.model], settings)
        self.names = model_names(models)
        self.served = served_models(models)
        self.sources = [model.source for model in local_models(models)]
        continues_text = not self.served and local_models(models)[0].chat.continues_text
        if self.served:
            require_text_rewards(settings)

        self.data = Data(settings.data, "prompts", world)
        self.text = Data(settings.text, "prompts", world)
        self.copied_from = Data(settings.copied_from, "groups", world)
        self.measures = find_measures(settings, continues_text, world)
        self.manager = tasks.find_tasks(settings, world) if settings.tasks else None

        self.seen = trained_prompts(source.output for source in self.sources)
        gaps = dict.fromkeys(measure.options["gap"] for measure in self.measures if "gap" in measure.options)
        system_prompt = common_system_prompt(models) or settings.system_prompt
        self.asking = settings.model_copy(update={"system_prompt": system_prompt})
        self.groups, self.trained = unseen_prompts(self.data, models, self.seen, [*settings.by, *gaps], self.asking)
        self.texts = held_out_texts(self.text, self.groups, self.seen)
        self.slices = find_slices(self.groups, settings.by)
        matched = [rows for column in gaps for rows in matched_sets(self.groups, column)]
        self.seeds = answer_seeds(self.groups, settings.seed, matched)

        collection = "eval-" + digest([fingerprint(model, self.loader) for model in models], settings.seed)[:12]
        self.judge = choose_judge(settings, continues_text, collection, self.loader, self.journal)

    def votes(self) -> str | None:
        """A hash that changes when the judge may have more to say, which makes a finished report out of date."""
        if self.judge and self.judge.kind == "people":
            return digest(self.judge.identity)
        earlier = self.world.once(lambda: read_output(self.settings.out)) if self.settings.endpoint else None
        if not earlier or earlier.stage != "eval":
            return None
        report = read_report(earlier.results)
        votes: str | None = earlier.manifest["identity"].get("votes")
        return digest(votes) if report.kind == "comparison" and report.lacks_judgments else votes

    def hashes(self) -> Json:
        settings, judge = self.settings, self.judge
        return {
            "baseline": self.models[0].identity,
            "model": [model.identity for model in self.models[1:]],
            "template": digest([model.template for model in self.models]),
            "data": self.data.hashes,
            "text": self.text.hashes,
            "copied_from": self.copied_from.hashes,
            "judge": digest(judge.identity) if judge and judge.kind != "people" else None,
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

    def verdicts(self, judge: Judge, answered: AnsweredPrompts, scores: Sequence[Shares]) -> dict[int, list[Verdict]]:
        """For each model but the baseline."""
        paired = {model: answered.pairs(model) for model in range(1, len(self.models))}
        # Judge every model's pairs first: `counted` raises if votes are missing, and people should get all at once.
        judged = {
            model: judge_pairs(judge, pairs, [self.names[model], self.names[0]], [scores[model], scores[0]])
            for model, pairs in paired.items()
        }
        return {model: counted(judge, self.names[model], pairs, judged[model]) for model, pairs in paired.items()}

    def contest(self, model: int, pairs: list[Group], scores: Sequence[Shares], verdicts: list[Verdict]) -> Contest:
        if not self.judge:
            return Contest(identical=sum(map(same, pairs)))
        margins = [lead(a or 0, b or 0) for a, b in zip(scores[model], scores[0], strict=True)]
        found = contest(pairs, verdicts, margins or [verdict.lead for verdict in verdicts], self.seeds)
        rival = self.models[model]
        trained = isinstance(rival, PromptedModel) and self.judge.trained(rival.source)
        return replace(found, trained_against_judge=trained)

    def measure(self, measure: Measure, answered: AnsweredPrompts) -> Figure:
        scorer = journalled(measure.reward, self.loader, self.journal)
        figure = answered.measured(measure, [answered.scores(model, scorer) for model in range(len(self.models))])
        for name, values in zip(self.names[1:], figure.values[1:], strict=True):
            if measure.direction and all(None in two for two in zip(values, figure.values[0], strict=True)):
                raise UserError(
                    f"{measure.name} has no value for both {name} and {self.names[0]} on any prompt, so it "
                    "cannot show a loss. Give prompts that it applies to, or drop it."
                )
        return figure

    def copied(self, answers: Sequence[ModelAnswers]) -> list[list[tuple[str, ...] | None]]:
        stats = DataStats("groups")
        source = (group for group, _ in stats.select(self.copied_from.entries(), lambda _: None))
        found = copied_runs(self.groups, [model.responses for model in answers], source)
        stats.require_enough(self.settings.max_skipped)
        say(f"--copied-from: {stats.summary()}")
        return found

    def samples(
        self, answered: AnsweredPrompts, scores: list[Shares], judged: dict[int, list[Verdict]], measured: list[Figure]
    ) -> Iterator[Json]:
        """The lines of samples.jsonl."""
        for row, group in enumerate(self.groups):
            texts = [answer_text(model.responses[row].message) for model in answered.answers]
            verdicts = {self.names[model]: judged[model][row] for model in judged}
            yield {
                "prompt": group.prompt,
                "responses": dict(zip(self.names, texts, strict=True)),
                "scores": {name: model[row] for name, model in zip(self.names, scores, strict=True) if model},
                "shares": {name: verdict.share for name, verdict in verdicts.items()},
                "reasons": {name: verdict.reason for name, verdict in verdicts.items() if verdict.reason},
                "measures": {
                    figure.name: {name: values[row] for name, values in zip(self.names, figure.values, strict=True)}
                    for figure in measured
                },
            }

    def run(self) -> tuple[ComparisonReport, list[Json]]:
        """The report, and its samples."""
        settings, models, judge = self.settings, self.models, self.judge
        length_unit = "characters" if self.served else "tokens"

        # 1. Benchmarks go first, since they load the models in a layout of their own.
        benchmarks, questions = tasks.run_all(models, self.asking, self.manager, self.seen, self.world)

        # 2. Every model answers, and the judge compares.
        answers = self.answers()
        answered = AnsweredPrompts(self.groups, answers)
        scores = [
            answered.scores(model, judge.scores) if judge and judge.scores else [] for model in range(len(models))
        ]
        judged = self.verdicts(judge, answered, scores) if judge else {}

        # 3. Every other figure is measured.
        rewards = self.clustered([Figure("reward", scores, 0, "Judge's mean score", ".3f")] if scores[0] else [])
        measured = [self.measure(measure, answered) for measure in self.measures]
        copying = [answered.copying(self.world.once(lambda: self.copied(answers)))] if settings.copied_from else []
        sliced = self.clustered([*measured, *copying])
        usual = self.clustered(answered.of_every_report(length_unit))
        figures = [*rewards, *sliced, *(task_figure(label, benchmarks) for label in benchmarks[0]), *usual]
        limit = min((model.room + model.max_new_tokens for model in local_models(models)), default=0)
        passages = [read_texts(model, self.texts, limit, self.loader, self.journal) for model in models]
        if isinstance(models[0], PromptedModel):
            figures.append(perplexity_figure(passages, models[0], bool(settings.text)))

        # 4. Each model gets its means, and each but the baseline its contest.
        def figures_of(model: int) -> ModelFigures:
            means = {figure.name: known_mean(figure.values[model]) for figure in (*rewards, *sliced, *usual)}
            return ModelFigures(
                name=self.names[model],
                path=str(models[model].name),
                reward=means.get("reward"),
                kl=means["kl"],
                length=means["length"],
                stop_rate=means["stop_rate"],
                repetition=means["repetition"],
                perplexity=passages[model].perplexity,
                copied=means.get("copied"),
                measures={each.name: means[figure.name] for each, figure in zip(self.measures, measured, strict=True)},
                tasks=task_marks(benchmarks[model]),
                lengths=answers[model].lengths(length_unit),
                served=answers[model].served,
            )

        baseline, compared = figures_of(0), []
        for model in range(1, len(models)):
            found = self.contest(model, answered.pairs(model), scores, judged.get(model, []))
            compared.append(ComparedModel(**vars(figures_of(model)), **vars(found)))

        # 5. All changes are tested together.
        shares: list[Shares] = [[0.5] * len(self.groups), *([each.share for each in own] for own in judged.values())]
        wins = Figure("win rate", shares, 1, clusters=self.seeds, examples=answered.example) if judge else None
        compared = with_findings(compared, figures, self.slices, wins, sliced)

        # 6. The verdicts are put into words.
        listed = [isinstance(model, PromptedModel) and model.source.output for model in models]
        rubric = read_rubric(settings.rubric) if settings.rubric else None
        sampling = settings.model_dump(include={"temperature", "top_p", "seed"})
        report = ComparisonReport(
            prompts=len(self.groups),
            trained_on=self.trained,
            unlisted=[name for name, output in zip(self.names, listed, strict=True) if not output],
            data=self.data.described(),
            lineage=lineage(self.sources),
            judge=NamedJudge(judge.kind, judge.name, rubric) if judge else NamedJudge(),
            length=settings.length,
            length_unit=length_unit,
            text=self.text.described(),
            copied_from=self.copied_from.described(),
            sampling=sampling | {"max_new_tokens": models[0].max_new_tokens},
            task_questions=questions,
            baseline=baseline,
            models=compared,
            served_notes=served_notes([baseline, *compared]),
        )
        report = replace(report, models=[with_verdict(model, report) for model in compared])
        return report, list(self.samples(answered, scores, judged, sliced))


def compare(settings: EvalSettings, world: World) -> Output:
    comparison = ModelComparison(settings, world)
    recorded, _ = identify("eval", settings, comparison.hashes(), world, "votes")
    if recorded is not settings:  # the folder's report was made with other defaults, which decide its answers
        settings, comparison = recorded, ModelComparison(recorded, world)
    hashes = comparison.hashes()
    with open_run("eval", settings, world, hashes=hashes, models=comparison.sources, renewable="votes") as run:
        if run.finished:
            return run.finished
        report, samples = comparison.run()
        return world.once(lambda: publish(run.workspace, run.folder, settings, report, samples))
