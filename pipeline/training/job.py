"""What an algorithm is given: its data, and the means to get models, actors and rewards."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from pipeline.console import say
from pipeline.distributed.sharding import local
from pipeline.engine.files.adapter_files import read_adapter
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import ModelLoader
from pipeline.engine.memory.planning import plan_memory
from pipeline.engine.model import Model
from pipeline.episodes.models import LONG_THOUGHT, decoding_for
from pipeline.episodes.rolling_out import LocalActor
from pipeline.outputs.workspace import CHECKPOINTS
from pipeline.running.memo import remembered
from pipeline.sampling.sampler import Decoding
from pipeline.settings.parts import Generating
from pipeline.tokenization.examples import Example
from pipeline.training import answer_length, upgrade
from pipeline.training.choices import Choices
from pipeline.training.inputs import Examples, Inputs
from pipeline.training.lessons import Teacher
from pipeline.training.model import TrainableModel
from pipeline.training.optimizer import Optimizer
from pipeline.training.samplers import JobSamplers
from pipeline.training.schedule import Schedule
from pipeline.training.watch_plan import WatchPlan, Workload, plan_watches


class Job:
    def __init__(self, *, inputs: Inputs, data: Examples, loader: ModelLoader, folder: Path) -> None:
        self.inputs, self.data, self.loader, self.folder = inputs, data, loader, folder
        self.settings, self.source, self.chat, self.world = inputs.settings, inputs.source, inputs.chat, loader.world
        self.choices = Choices(folder, self.world)
        self.samplers = JobSamplers(inputs, data, self.world, folder)
        width = getattr(self.source.config.get_text_config(), "hidden_size", 1)
        self.schedule = Schedule.of(self.settings, len(data.train), width, self.choices)

    @cached_property
    def added_tokens(self) -> list[int]:
        """Those that the data holds. A resumed run keeps the ones that it began with."""

        def find() -> list[int]:
            begun = upgrade.added_tokens(self.folder / CHECKPOINTS)
            return self.data.train.holding(self.chat.tokenizer.get_added_vocab().values()) if begun is None else begun

        return self.world.once(find)

    def trainable(self, start: ModelSource, scorer: bool) -> Model:
        return self.loader.trainable(start, self.settings, self.chat, self.settings.seed, scorer, self.added_tokens)

    def policy(self, new_row_rate: float = 0, holds_rows: bool = False) -> TrainableModel:
        """An adapter may also train the embeddings of a few tokens, called its rows.

        If this stage adds a row, the rows learn at `new_row_rate`, or at the peak rate if that is higher.
        With `holds_rows`, the rows that an earlier stage trained stay as they are. A stop token's row moves far faster
        than LoRA does, so a loss that ignores that token would teach the model to write on for ever.
        """
        model, peak_rate = self.trainable(self.source, scorer=False), self.schedule.peak_rate
        earlier = read_adapter(self.source)[0].tokens if self.source.has_adapter else []
        tokens = model.adapter.tokens if model.adapter else []
        row_rate, held_rows = 0 if holds_rows else peak_rate, []
        if tokens != earlier:
            row_rate = max(new_row_rate, peak_rate)
            held_rows = [row for row, token in enumerate(tokens) if holds_rows and token in earlier]
        return TrainableModel(model, Optimizer(model, self.settings, peak_rate, row_rate, held_rows))

    def imitating_policy(self) -> TrainableModel:
        """A stop token that the base never learnt starts many nats too low. At LoRA's rate, a short run never stops."""
        return self.policy(new_row_rate=min(10 * self.schedule.peak_rate, 5e-3))

    def teacher(self, student: Model, temperature: float) -> Teacher:
        found = self.inputs.teacher
        assert found
        return Teacher(found=found, model=self.loader.frozen(found.source), student=student, temperature=temperature)

    def reference(self) -> Model:
        """The starting model, frozen."""
        return self.loader.reference(self.source, self.settings)

    def free_reference(self) -> Model | None:
        """The reference, if it needs no second copy of the weights."""
        needs_copy = self.settings.full or (self.source.has_adapter and read_adapter(self.source)[0].rewrites_base)
        return None if needs_copy else self.reference()

    def reward_model(self) -> TrainableModel:
        model = self.trainable(self.source, scorer=True)
        return TrainableModel(model, Optimizer(model, self.settings, self.schedule.peak_rate))

    def value_model(self, start: ModelSource, rate: float) -> TrainableModel:
        """Like a reward model, but its head has a bias, and inputs that can be standardised."""
        model = self.trainable(start, scorer=True)
        assert model.score is not None
        model.bias = model.score.new_zeros(1).requires_grad_()
        model.features = torch.cat([torch.zeros_like(model.score), torch.ones_like(model.score)])
        return TrainableModel(model, Optimizer(model, self.settings, rate))

    def can_continue(self, reward: ModelSource) -> bool:
        """Whether a reward stage's output reads the policy's tokens, and needs no further frozen base."""
        same_base = reward.has_adapter and self.loader.key(reward) == self.loader.key(self.source)
        alike = bool(reward.output) and reward.form == self.source.form and (same_base or self.settings.full)
        return alike and reward.chat().fingerprint == self.chat.fingerprint

    def actor(self, model: Model, decoding: Decoding) -> LocalActor:
        sampler, toolbox = self.samplers.of(model, decoding), self.inputs.toolbox
        limit = self.episode_limit(decoding) if toolbox else 0
        return LocalActor(model=model, sampler=sampler, chat=self.chat, decoding=decoding, toolbox=toolbox, limit=limit)

    def episode_limit(self, decoding: Decoding) -> int:
        """By default it has room for two of the longest turns, where the model's context allows that."""
        needed = max(self.inputs.limit, self.data.longest_prompt + 2 * decoding.max_new_tokens)
        return self.settings.max_length or min(needed, self.inputs.context or needed)

    def decoding(self, settings: Generating, policy: Model | None = None, teacher: Model | None = None) -> Decoding:
        """Unless the user set a limit, it has room for the model's normal answers.

        Later commands inherit a limit that is chosen here, so it rests on what the model writes: on the answers of the
        untrained `policy` or of its `teacher`, on the demonstrations that it learns, or on an earlier stage's limit.
        """
        limit = self.inputs.limit
        given = decoding_for(settings, self.chat, limit)
        if settings.max_new_tokens or self.chat.continues_text:
            return given
        room = self.settings.max_length or self.inputs.context or limit
        patience = most = max(given.max_new_tokens, min(limit // 2, room - self.data.longest_prompt))
        if self.settings.method.samples and not self.settings.max_length:  # only the model's context limits thinking
            most = max(most, (self.inputs.context or answer_length.UNSTATED_CONTEXT) - self.data.longest_prompt)
            patience = min(most, LONG_THOUGHT) if self.chat.reasoning_marks.native else patience
        inherited = self.source.manifest.get("chosen", {}).get("max_new_tokens", 0)
        imitates = self.settings.method.learns_from == "demonstrations"
        if not (policy or inherited or imitates or "max_new_tokens" in self.choices.made):
            return replace(given, max_new_tokens=most)  # it only bounds the watches, so it is not recorded

        def fit() -> int:
            in_data, least = self.data.response_lengths, given.max_new_tokens
            if not policy:
                return answer_length.fitting_limit(in_data, [], max(least, inherited), most)
            actor, prompts = self.actor(policy, given), [example.prompt for example in self.data.typical]
            if teacher and (found := self.inputs.teacher):
                actor, prompts = found.in_place_of(actor, teacher), found.prompts(self.data.typical)
            author = "teacher" if teacher else "starting model"
            say(f"Sampling a few answers of the {author}, to see how long they are.")
            sampled = answer_length.sampled_lengths(actor, prompts, patience, most)
            fitting = answer_length.fitting_limit(in_data, sampled, least, most, author)
            say(f"An answer may have up to {fitting:,} tokens. --max-new-tokens changes that.")
            return fitting

        # With --resume, the prompts may have grown since.
        return replace(given, max_new_tokens=min(self.choices.choose("max_new_tokens", fit), most))

    def watch_plan(self, work: Workload) -> WatchPlan:
        def plan() -> dict[str, int]:
            return plan_watches(self.settings, self.schedule.steps, len(self.data.held_out), work)._asdict()

        return WatchPlan(**self.choices.choose("watching", plan))

    def plan_memory(self, models: Sequence[TrainableModel]) -> None:
        """Plans each trained model's passes again, now that all models are loaded and the data is known."""
        settings, train = self.settings, self.data.train
        trained = sum(local(weight).nbytes for model in models for weight in model.parameters().values())
        # Gradients are as large as the weights. Adam's state is twice that, or half in 8 bits.
        reserved = 3 * trained if settings.optimizer == "adamw" else 3 * trained // 2
        decoding = self.decoding(settings) if isinstance(settings, Generating) else None
        new_tokens = decoding.max_new_tokens if decoding else 0
        episode = self.episode_limit(decoding) if decoding and self.inputs.toolbox else 0
        examples = train.largest(64)
        for model in models:
            longest = max(model.costs(examples, lambda example: example.sequences))
            # Sampled responses are split over passes, so that a pass holds one, or as much again as its prompt.
            longest += min(settings.needs().responses * new_tokens, max(new_tokens, longest))
            longest = max(longest, episode)
            plan_memory(model.backbone, settings.token_budget, reserved, longest, settings.activation_checkpointing)

    def reference_logprobs(self, reference: Model, examples: Sequence[Example]) -> list[torch.Tensor]:
        """[the tokens of all its responses] for each example.

        They are kept on disk a whole step at a time, so that a run which finds them there is the same to the last bit.
        """
        backbone = reference.backbone
        how = str(backbone.placement), backbone.quantize, backbone.full, sorted(backbone.paths)
        passes = backbone.plan.token_budget, torch.get_num_threads(), self.world.size
        read = [(example.prompt, example.responses, *example.episodes) for example in examples]
        key = "tokens", self.source.identity, how, passes, read

        def work() -> list[str]:
            found = reference.response_logprobs(examples)
            return [b64encode(logprobs.numpy().tobytes()).decode() for logprobs in found]

        stored = remembered(self.world, "reference", key, work) if examples else []
        return [torch.frombuffer(bytearray(b64decode(text)), dtype=torch.float32) for text in stored]
