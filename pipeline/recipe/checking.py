"""Find the errors in a recipe that can be found before anything is trained.

A stage's output does not exist yet, so it is checked through its root: the model that its chain of stages starts from.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.algorithms.ppo import Ppo
from pipeline.data.conversations import Conversations
from pipeline.data.reading import groups_in
from pipeline.data.sources import Source
from pipeline.data.stats import DataStats
from pipeline.data.uses import USE_FOR, Use
from pipeline.distributed.world import World
from pipeline.engine.adapters.new_adapters import DEFAULT_RANK
from pipeline.engine.files.source import ModelSource, locate
from pipeline.errors import UserError
from pipeline.evaluation.measures import DIRECTIONS, split_options
from pipeline.evaluation.prompts import PromptedModel, prompt_corpus, served_models, with_served
from pipeline.evaluation.served import require_text_rewards
from pipeline.evaluation.slices import cells
from pipeline.evaluation.tasks import find_tasks, task_files
from pipeline.judges.criteria import read_rubric
from pipeline.judges.rewards import find_reward
from pipeline.outputs.output import trained_prompts
from pipeline.outputs.workspace import require_no_foreign_files
from pipeline.recipe.reading import Recipe, Stage, about, names_in
from pipeline.running.inputs import Data
from pipeline.settings.inference import EvalSettings, SampleSettings
from pipeline.settings.parts import Hardware
from pipeline.settings.served import ServedName
from pipeline.settings.training import PpoSettings, TrainingSettings
from pipeline.stages.preparing import check_model, split, target_layers
from pipeline.training.algorithm import Needs


@dataclass(frozen=True)
class AdapterShape:
    rank: int
    alpha: float
    dora: bool
    targets: list[str]


def adapter_shape(settings: TrainingSettings, root: ModelSource, earlier: AdapterShape | None) -> AdapterShape:
    """The shape of the adapter that a stage writes. A stage that continues an `earlier` one must keep its shape."""
    if earlier is None:
        rank = settings.lora_rank or DEFAULT_RANK
        return AdapterShape(rank, settings.lora_alpha or 2 * rank, settings.dora, settings.lora_targets)
    continues = f"it continues the adapter in {settings.model}, so it cannot"
    if settings.lora_rank not in (None, earlier.rank) or settings.lora_alpha not in (None, earlier.alpha):
        raise UserError(f"{continues} have another rank or alpha.")
    if settings.dora and not earlier.dora:
        raise UserError(f"{continues} become DoRA.")
    if settings.lora_targets and target_layers(root, settings.lora_targets) != target_layers(root, earlier.targets):
        raise UserError(f"{continues} have other targets.")
    return earlier


@dataclass(frozen=True)
class PlannedModel:
    """What is known of a model before it exists."""

    root: ModelSource
    template: str | None = None  # None until a stage has fixed it
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    is_reward: bool = False
    lora: AdapterShape | None = None
    prompts: Conversations = field(default_factory=Conversations)  # those that it is sure to be trained on


class Checker:
    def __init__(self) -> None:
        self.world = World(Hardware(device="cpu"))
        self.models: dict[str, PlannedModel] = {}
        self.stores: set[str] = set()

    def model(self, name: str, settings: Any, generates: bool) -> PlannedModel:
        if name in self.stores:
            raise UserError(f"{name} is a store, not a model.")
        if name in self.models:
            planned = self.models[name]
        else:
            source = locate(name, settings.trust_remote_code)
            if generates:
                source.require_generator()
            planned = PlannedModel(source, is_reward=source.is_classifier, prompts=trained_prompts([source.output]))
        if generates and planned.is_reward:
            raise UserError(f"{name} is a reward model, and this needs a model that writes text.")
        given = getattr(settings, "template", "auto")
        if (
            planned.template
            and given != "auto"
            and planned.root.chat(given).template != planned.root.chat(planned.template).template
        ):
            raise UserError(f"{name} is trained with another chat template. Leave `template` out to keep it.")
        kwargs = planned.template_kwargs | getattr(settings, "chat_template_kwargs", {})
        if (system_prompt := getattr(settings, "system_prompt", None)) is None:
            system_prompt = planned.system_prompt
        return replace(planned, template=planned.template or given, template_kwargs=kwargs, system_prompt=system_prompt)

    def reward(self, name: str, settings: Any) -> None:
        if name not in self.models:
            find_reward(name, settings.trust_remote_code)
        elif not self.models[name].is_reward:
            raise UserError(f"{name} is not a reward model. Name a reward stage.")

    def data(self, sources: list[Source], use: Use) -> Data | None:
        """None if a source is a store that an earlier stage will fill. The others are then only checked by reading."""
        present = [source for source in sources if source.path not in self.stores]
        for source in present:
            if source.path in self.models:
                raise UserError(f"{source.path} is a model, not data.")
        data = Data(present, use, self.world)
        if len(present) == len(sources):
            return data
        self.read_through(data, use)
        return None

    def read_through(self, data: Data | None, use: Use, max_skipped: float = 1) -> None:
        if data and data.sources:
            DataStats(use).count(data.entries()).require_enough(max_skipped)

    def training(self, settings: TrainingSettings) -> PlannedModel:
        planned = self.model(settings.model, settings, generates=settings.stage != "reward")
        check_model(
            settings,
            planned.root if settings.model not in self.models else replace(planned.root, own=planned.root.base),
        )
        lora = adapter_shape(settings, planned.root, planned.lora)
        chat = planned.root.chat(planned.template or "auto").with_defaults(
            planned.template_kwargs, planned.system_prompt
        )
        limit = planned.root.length_limit(settings.max_length)
        use = USE_FOR[settings.stage]
        data, extra = self.data(settings.data, use), self.data(settings.eval_data, use)
        needs = Ppo.needs(settings) if isinstance(settings, PpoSettings) else Needs()
        for text in needs.texts.values():
            self.read_through(self.data(text, "groups"), "groups", settings.max_skipped)
        prompts = planned.prompts
        if data and extra:
            train, _ = split(settings, needs, chat, limit, data, extra, prompts)
            if not settings.max_steps and (settings.epochs or 1) >= 1:  # else it may not reach every prompt
                prompts += train.conversations
        inherited = planned.root.has_adapter and not planned.lora
        return replace(
            planned,
            is_reward=settings.stage == "reward",
            lora=None if settings.full or inherited else lora,
            prompts=prompts,
        )

    def answering(self, settings: SampleSettings | EvalSettings) -> None:
        names = names_in(settings, "baseline", "model")
        planned_models = [
            self.model(name, settings, generates=True) for name in names if not isinstance(name, ServedName)
        ]
        local = [
            PromptedModel.of(
                planned.root,
                planned.template or "auto",
                settings.model_copy(
                    update={"chat_template_kwargs": planned.template_kwargs, "system_prompt": planned.system_prompt}
                ),
                [other.root for other in planned_models],
            )
            for planned in planned_models
        ]
        models = with_served(names, local, settings)
        if isinstance(settings, EvalSettings) and served_models(models):
            require_text_rewards(settings)
        if data := self.data(settings.data, "prompts"):
            prompts = prompt_corpus(data, models, settings).conversations
            trained = sum((planned.prompts for planned in planned_models), Conversations())
            if isinstance(settings, EvalSettings) and prompts.within(trained).all():
                raise UserError("the models are trained on every prompt of its data. Give it new prompts.")

    def evaluation(self, settings: EvalSettings) -> None:
        if not settings.baseline:
            for name in settings.model:
                self.reward(name, settings)
            return self.read_through(self.data(settings.data, "preferences"), "preferences", settings.max_skipped)
        self.answering(settings)
        self.read_through(self.data(settings.text, "prompts"), "prompts")
        self.read_through(self.data(settings.copied_from, "groups"), "groups", settings.max_skipped)
        measures = [split_options(name) for name in names_in(settings, *DIRECTIONS)]
        for name, _ in measures:
            self.reward(name, settings)
        columns = [*settings.by, *(options["gap"] for _, options in measures if "gap" in options)]
        if columns and (data := self.data(settings.data, "prompts")):
            one_of_each_header = {tuple(group.columns): group for group in groups_in(data.entries())}
            for column in columns:
                cells(list(one_of_each_header.values()), column)
        if settings.tasks:
            task_files(settings)
            find_tasks(settings, self.world)

    def stage(self, stage: Stage) -> None:
        settings: Any = stage.settings
        for name in names_in(settings, "reward", "judge", "watch_judge"):
            self.reward(name, settings)
        if getattr(settings, "rubric", None):
            read_rubric(settings.rubric)
        if getattr(settings, "chat_judge", None) and not settings.endpoint:
            self.model(settings.chat_judge, Hardware(trust_remote_code=settings.trust_remote_code), generates=True)
        if hasattr(settings, "out"):
            require_no_foreign_files(settings.out)
        if isinstance(settings, TrainingSettings):
            self.models[str(settings.out)] = self.training(settings)
        elif isinstance(settings, EvalSettings):
            self.evaluation(settings)
        elif isinstance(settings, SampleSettings):
            self.answering(settings)
            self.stores.add(settings.store)
        elif stage.command.words == "export":
            self.models[str(settings.out)] = replace(self.model(settings.model, settings, generates=False), lora=None)
        else:
            if settings.store not in self.stores:
                self.data([Source(path=settings.store)], "prompts")
            self.stores.add(settings.store)


def check(recipe: Recipe) -> None:
    checker = Checker()
    for stage in recipe.stages:
        with about(stage.name):
            checker.stage(stage)
