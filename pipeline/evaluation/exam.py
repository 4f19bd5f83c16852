"""Models answer prompts that none of them was trained on, and all that needs no rival is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from pipeline.console import Json, say
from pipeline.data.agent_responses import as_asked
from pipeline.data.group import Group
from pipeline.data.reading import groups_in
from pipeline.data.stats import DataStats
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.models import PromptedModel, find_models, local_models, prompts_between_saves, served_models
from pipeline.episodes.toolbox import find_toolbox
from pipeline.errors import UserError
from pipeline.evaluation import tasks
from pipeline.evaluation.answers import ModelAnswers, answer, answer_seeds
from pipeline.evaluation.changes import Figure
from pipeline.evaluation.copying import copied_runs
from pipeline.evaluation.episode_figures import COUNTS
from pipeline.evaluation.evidence import counted
from pipeline.evaluation.figures import AnsweredPrompts
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.judging import AnswerScores, choose_judge, journalled
from pipeline.evaluation.measures import DIRECTIONS, Measure, find_measures, matched_sets
from pipeline.evaluation.perplexity import held_out_texts, perplexity_figure, read_texts
from pipeline.evaluation.prompts import model_names
from pipeline.evaluation.report.publishing import lineage
from pipeline.evaluation.selection import SKIPPED, UNFIT, unseen_prompts
from pipeline.evaluation.served import require_text_rewards, served_answers, served_notes
from pipeline.evaluation.slices import find_slices, slice_names
from pipeline.evaluation.task_scores import task_figure, task_marks
from pipeline.hashing import digest
from pipeline.judges.arguments import RowSurvey
from pipeline.judges.completions import as_stored
from pipeline.judges.criteria import read_rubric, reference_of
from pipeline.outputs.output import trained_prompts
from pipeline.outputs.report import EpisodeFigures, ModelFigures, NamedJudge
from pipeline.running.inputs import Data
from pipeline.sampling.served import ServedModel
from pipeline.settings.inference import EvalSettings
from pipeline.statistics.passes import is_binary, pass_at
from pipeline.statistics.vetoes import known_mean
from pipeline.tokenization.messages import answer_text


@dataclass(frozen=True)
class Marks:
    """What an exam found. Every list by model starts with the baseline, if there is one."""

    answered: AnsweredPrompts
    scores: list[AnswerScores]  # the judge's, of whole answers. Empty for a judge that only compares
    figures: list[Figure]
    measured: list[Figure]  # those of the figures that the user asked for on each answer
    models: list[ModelFigures]
    task_questions: Json


def joined(conversations: Sequence[int], matched: Sequence[Sequence[int]]) -> list[int]:
    """A cluster for each prompt. A matched set shares its seeds, which ties its prompts' conversations together."""
    sets = DisjointSet(conversations)
    for rows in matched:
        for row in rows:
            sets.merge(conversations[rows[0]], conversations[row])
    return [sets[conversation] for conversation in conversations]


def require_same_tasks(rows: Sequence[Group], answers: Sequence[ModelAnswers]) -> None:
    """Whoever compares two episodes is shown one prompt."""
    for group, *responses in zip(rows, *(own.responses for own in answers), strict=True):
        if any(as_asked(group, each).prompt != as_asked(group, responses[0]).prompt for each in responses):
            raise UserError(
                "The environment's `reset` gave two models different text for one row, so their episodes cannot be "
                "compared. Have it depend on the row alone, as by seeding its random numbers from a column."
            )


class Exam:
    """Making one checks every input, and loads no weights."""

    def __init__(self, settings: EvalSettings, world: World) -> None:
        self.settings = settings
        self.world = world
        self.loader = ModelLoader(settings, world)
        self.journal = Journal(world, prompts_between_saves(settings, world))

        self.toolbox = toolbox = find_toolbox(settings, world)
        self.models = models = find_models([*filter(None, [settings.baseline]), *settings.model], settings, toolbox)
        self.names = model_names(models)
        self.sources = [model.source for model in local_models(models)]
        self.length_unit = "characters" if served_models(models) else "tokens"
        continues_text = not served_models(models) and local_models(models)[0].chat.continues_text
        if served_models(models):
            require_text_rewards(settings)

        self.data = Data(settings.data, "prompts", world)
        self.data.equipment = toolbox.equipment if toolbox else None
        self.text = Data(settings.text, "prompts", world)
        self.copied_from = Data(settings.copied_from, "groups", world)
        self.measures = find_measures(settings, continues_text, world)
        self.manager = tasks.find_tasks(settings, world) if settings.tasks else None

        # Each model answers under its own system prompt. A judge sees that only if all have the same.
        self.same_system_prompt = len({model.system_prompt for model in models}) == 1
        common = models[0].system_prompt if self.same_system_prompt else ""
        asking = settings.model_copy(update={"system_prompt": common or settings.system_prompt})

        self.seen = trained_prompts(source.output for source in self.sources)
        gaps = dict.fromkeys(measure.options["gap"] for measure in self.measures if "gap" in measure.options)
        self.selection = unseen_prompts(self.data, models, self.seen, [*settings.by, *gaps], asking)
        self.prompts = self.selection.groups
        self.texts = held_out_texts(self.text, self.prompts, self.seen)
        self.matched = {column: matched_sets(self.prompts, column) for column in gaps}
        self.slices = find_slices(self.for_each_answer(self.prompts), settings.by)
        survey = cache(lambda: RowSurvey.of(self.selection.corpus.all_groups()))
        self.measures = [replace(measure, reward=measure.reward.fitted(survey)) for measure in self.measures]
        own_reward = toolbox.reward if toolbox else None
        self.judge = choose_judge(settings, continues_text, self.loader, self.journal, survey, own_reward)
        if own_reward and (settings.judge is not None or settings.chat_judge or settings.store):
            self.measures.append(Measure(own_reward.name, own_reward, direction=0, options={}))
        elif toolbox and own_reward:
            toolbox.require_rewards("--judge")

    def for_each_answer(self, by_prompt: Sequence[Any]) -> list[Any]:
        return [value for value in by_prompt for _ in range(self.settings.responses)]

    @property
    def calls_functions(self) -> bool:
        if self.toolbox or (self.judge and self.judge.is_function):
            return True
        return not all(each.reward.source for each in self.measures)

    def lost_slices(self) -> list[str]:
        """Those that the data has, but only in prompts that were skipped."""
        if not self.settings.by or self.selection.left_out.keys().isdisjoint([SKIPPED, UNFIT]):
            return []
        kept = slice_names(self.selection.readable(), self.settings.by)
        given = slice_names(groups_in(self.data.entries()), self.settings.by)
        return sorted(name for key, name in given.items() if key not in kept)

    def hashes(self) -> Json:
        settings, judge = self.settings, self.judge
        return {
            "baseline": self.models[0].identity if settings.baseline else None,
            "model": [model.identity for model in self.models[-len(settings.model) :]],
            "template": digest([model.template for model in self.models]),
            "data": self.data.hashes,
            "text": self.text.hashes,
            "copied_from": self.copied_from.hashes,
            "judge": digest(judge.identity) if judge else None,
            "rubric": settings.rubric and digest(read_rubric(settings.rubric)),
            "task_folder": tasks.task_files(settings),
            **({"sampler": "a rollout server"} if settings.rollout_server else {}),  # which draws other answers
            **(self.toolbox.hashes if self.toolbox else {}),
        } | {
            setting: [measure.identity for measure in self.measures if measure.direction == direction]
            for setting, direction in DIRECTIONS.items()
        }

    def answered(self) -> AnsweredPrompts:
        settings, matched = self.settings, [rows for sets in self.matched.values() for rows in sets]
        seeds = answer_seeds(self.prompts, settings.seed, matched, settings.responses)
        baseline = self.models[0] if settings.baseline else None

        def answers_of(index: int) -> ModelAnswers:
            if isinstance(model := self.models[index], ServedModel):
                return served_answers(model, self.prompts, seeds, self.journal, settings.max_skipped)
            local = answer(model, baseline, self.prompts, seeds, self.loader, self.journal, bool(settings.store))
            if served_models(self.models):  # a function must not tell the models apart by how their reasoning is marked
                return replace(local, responses=list(map(as_stored, local.responses)))
            return local

        # Served models go first, since a server that fails should do so before any weights are loaded.
        order = sorted(range(len(self.models)), key=lambda index: isinstance(self.models[index], PromptedModel))
        answers = {index: answers_of(index) for index in order}
        rows = self.for_each_answer(self.prompts)
        clusters = self.for_each_answer(joined(self.selection.conversations, matched))
        in_order = [answers[index] for index in sorted(answers)]
        if settings.chat_judge or settings.store:
            require_same_tasks(rows, in_order)
        return AnsweredPrompts(rows, in_order, clusters, settings.responses, has_episodes=bool(self.toolbox))

    def scores(self, answered: AnsweredPrompts) -> list[AnswerScores]:
        if not self.judge or not self.judge.scores:
            return [[] for _ in self.models]
        found = (answered.scores(model, self.judge.scores) for model in range(len(self.models)))
        return [answers.only_whole(own) for answers, own in zip(answered.answers, found, strict=True)]

    def measure(self, measure: Measure, answered: AnsweredPrompts) -> Figure:
        scorer, count = journalled(measure.reward, self.loader, self.journal), self.settings.responses
        sets = self.matched.get(measure.options.get("gap", ""), [])
        matched = [[row * count + draw for row in rows] for rows in sets for draw in range(count)]
        scores = [answered.scores(model, scorer) for model in range(len(self.models))]
        figure = answered.measured(measure, scores, matched)
        for model in range(1, len(self.models)) if measure.direction else ():
            is_blank = all(None in two for two in zip(figure.values[model], figure.values[0], strict=True))
            if is_blank and all(answered.pairs(model).whole):
                raise UserError(
                    f"{measure.name} has no value for both {self.names[model]} and {self.names[0]} on any prompt, so "
                    "it cannot show a loss. Give prompts that it applies to, or drop it."
                )
        return figure

    def copied(self, answered: AnsweredPrompts) -> list[list[tuple[str, ...] | None]]:
        stats = DataStats("groups")
        source = (group for group, _ in stats.select(self.copied_from.entries(), lambda _: None))
        found = copied_runs(answered.groups, [model.responses for model in answered.answers], source)
        stats.require_enough(self.settings.max_skipped)
        say(f"--copied-from: {stats.summary()}")
        return found

    def take(self) -> Marks:
        settings, models = self.settings, self.models

        # 1. Benchmarks go first, since they load the models in a layout of their own.
        benchmarks, questions = tasks.run_all(models, settings, self.manager, self.seen, self.world)

        # 2. Every model answers, and a judge that can score one answer alone does so.
        answered = self.answered()
        scores = self.scores(answered)
        is_graded = is_binary([score for own in scores for score in own])

        # 3. Every other figure is measured.
        rewards = [answered.rewarded(scores, is_graded)] if scores[0] else []
        measures = {measure.name: self.measure(measure, answered) for measure in self.measures}
        copying = [answered.copying(self.world.once(lambda: self.copied(answered)))] if settings.copied_from else []
        measured = [*measures.values(), *copying]
        usual = answered.of_every_report(self.length_unit)
        labels = dict.fromkeys(label for own in benchmarks for label in own)
        figures = [*rewards, *measured, *(task_figure(label, benchmarks) for label in labels), *usual]
        limit = min((model.room + model.max_new_tokens for model in local_models(models)), default=0)
        texts = self.texts if settings.text or not settings.rollout_server else []  # reading them takes the weights
        passages = [read_texts(model, texts, limit, self.loader, self.journal) for model in models]
        if isinstance(models[0], PromptedModel) and texts:
            figures.append(perplexity_figure(passages, models[0], bool(settings.text)))

        # 4. Each model gets its means.
        def figures_of(model: int) -> ModelFigures:
            means = {figure.name: known_mean(figure.values[model]) for figure in (*rewards, *measured, *usual)}
            answers, episodes = answered.answers[model], None
            if answered.has_episodes:
                success = fmean(score or 0 for score in scores[model]) if is_graded else None
                episodes = EpisodeFigures(success=success, **{name: means[name] for name in COUNTS})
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
                measures={name: means[figure.name] for name, figure in measures.items()},
                tasks=task_marks(benchmarks[model]),
                pass_at=pass_at(scores[model], settings.responses) if is_graded else None,
                answers=counted(answers.states),
                max_new_tokens=models[model].max_new_tokens,
                lengths=answers.lengths(self.length_unit),
                served=answers.served,
                episodes=episodes,
            )

        return Marks(answered, scores, figures, measured, list(map(figures_of, range(len(models)))), questions)

    def named_judge(self) -> NamedJudge:
        settings, judge = self.settings, self.judge
        rubric = read_rubric(settings.rubric) if settings.rubric else None
        references = sum(reference_of(group) is not None for group in self.prompts) if settings.chat_judge else 0
        if settings.store:
            return NamedJudge("people", str(settings.store), rubric, judge.name if judge else None, references)
        return NamedJudge(judge.kind, judge.name, rubric, None, references) if judge else NamedJudge()

    def inputs(self, marks: Marks) -> dict[str, Any]:
        """The fields of an `AnswersReport`."""
        listed = [isinstance(model, PromptedModel) and model.source.output for model in self.models]
        sampling = self.settings.model_dump(include={"temperature", "top_p", "seed", "responses"})
        return {
            "prompts": len(self.prompts),
            "conversations": len(set(self.selection.conversations)),
            "trained_on": self.selection.trained_on,
            "left_out": self.selection.left_out,
            "unlisted": [name for name, output in zip(self.names, listed, strict=True) if not output],
            "data": self.data.described(),
            "lineage": lineage(self.sources),
            "judge": self.named_judge(),
            "length_unit": self.length_unit,
            "text": self.text.described(),
            "copied_from": self.copied_from.described(),
            "sampling": sampling | {"max_new_tokens": max(model.max_new_tokens for model in self.models)},
            "task_questions": marks.task_questions,
            "served_notes": served_notes(marks.models),
        }

    def sample(self, marks: Marks, row: int) -> Json:
        """A line of samples.jsonl."""
        answers = dict(zip(self.names, marks.answered.answers, strict=True))
        steps = {name: list(own.responses[row].steps) for name, own in answers.items()}
        return {
            "prompt": as_asked(marks.answered.groups[row], marks.answered.answers[0].responses[row]).prompt,
            "responses": {name: answer_text(own.responses[row].message) for name, own in answers.items()},
            **({"steps": steps} if marks.answered.has_episodes else {}),
            "endings": {name: own.states[row].value for name, own in answers.items()},
            "scores": {name: own[row] for name, own in zip(self.names, marks.scores, strict=True) if own},
            "measures": {
                figure.name: {name: values[row] for name, values in zip(self.names, figure.values, strict=True)}
                for figure in marks.measured
            },
        }
