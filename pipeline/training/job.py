"""What an algorithm is given: its data, and the means to get models, samplers and rewards."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow.compute
import torch

from pipeline.engine.files.adapter_files import read_adapter
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import ModelLoader
from pipeline.engine.model import Model
from pipeline.hashing import digest
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import Reward, Scorer
from pipeline.outputs.workspace import CHECKPOINTS
from pipeline.running.inputs import decoding
from pipeline.running.memo import remembered
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding, Sampler
from pipeline.settings.parts import Generating
from pipeline.settings.training import TrainingSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.examples import Example
from pipeline.tokenization.renderer import Chat
from pipeline.training import answer_length, checkpoints
from pipeline.training.choices import Choices
from pipeline.training.model import TrainableModel
from pipeline.training.optimizer import Optimizer
from pipeline.training.probe_features import remembered_states
from pipeline.training.schedule import Schedule

T = TypeVar("T")
TYPICAL = 128


def used_tokens(corpus: Corpus, candidates: Iterable[int]) -> list[int]:
    used: set[int] = set()
    for batch in corpus.table.to_batches():
        for tokens in (batch["prompt"].flatten(), batch["responses"].flatten().flatten()):
            used.update(pyarrow.compute.unique(tokens).to_pylist())
    return sorted(used.intersection(candidates))


@dataclass(frozen=True)
class Job:
    settings: TrainingSettings
    source: ModelSource  # the starting model
    chat: Chat
    limit: int  # tokens in a prompt and a response
    train: Corpus
    held_out: list[Example]
    reward: Mixture | None
    texts: dict[str, Corpus]  # those of the algorithm's `Needs`
    loader: ModelLoader
    folder: Path  # in which the run works
    choices: Choices
    watch_judge: Reward | None = None

    @cached_property
    def schedule(self) -> Schedule:
        width = getattr(self.source.config.get_text_config(), "hidden_size", 1)
        return Schedule.of(self.settings, len(self.train), width, self.choices)

    @cached_property
    def held_out_hash(self) -> str:
        examples = self.held_out or self.typical
        return digest([(each.sequences, each.comparisons if each.liked is None else each.liked) for each in examples])

    @cached_property
    def typical(self) -> list[Example]:
        """Training examples from all over the data, for estimates."""
        return list(self.train.select(np.argsort(self.train.keys, kind="stable")[:TYPICAL]))

    @cached_property
    def added_tokens(self) -> list[int]:
        """Those that the data holds. A resumed run keeps the ones that it began with."""

        def find() -> list[int]:
            begun = checkpoints.added_tokens(self.folder / CHECKPOINTS)
            return used_tokens(self.train, self.chat.tokenizer.get_added_vocab().values()) if begun is None else begun

        return self.once(find)

    def trainable(self, start: ModelSource, scorer: bool) -> Model:
        return self.loader.trainable(start, self.settings, self.chat, self.settings.seed, scorer, self.added_tokens)

    def policy(self, new_row_rate: float = 0, holds_rows: bool = False) -> TrainableModel:
        """Token rows learn at `new_row_rate` or more if any starts from scratch here. The others can be held still.

        A stop token's row moves its logit far faster than LoRA moves any other. A loss that does not look after that
        token then teaches a model to write on for ever.
        """
        model, peak = self.trainable(self.source, scorer=False), self.schedule.peak_rate
        earlier = read_adapter(self.source)[0].tokens if self.source.has_adapter else []
        tokens = model.adapter.tokens if model.adapter else []
        row_rate = max(new_row_rate, peak) if tokens != earlier else 0 if holds_rows else peak
        held = [row for row, token in enumerate(tokens) if holds_rows and row_rate and token in earlier]
        return TrainableModel(model, Optimizer(model, self.settings, peak, row_rate, held), self.added_tokens)

    def reference(self) -> Model:
        """The starting model, frozen."""
        return self.loader.reference(self.source, self.settings)

    def free_reference(self) -> Model | None:
        """The reference, if it needs no second copy of the weights."""
        needs_copy = self.settings.full or (self.source.has_adapter and read_adapter(self.source)[0].rewrites_base)
        return None if needs_copy else self.reference()

    def reward_model(self) -> TrainableModel:
        model = self.trainable(self.source, scorer=True)
        return TrainableModel(model, Optimizer(model, self.settings, self.schedule.peak_rate), self.added_tokens)

    def value_model(self, start: ModelSource, rate: float) -> TrainableModel:
        """Like a reward model, but its head has a bias, and inputs that can be standardised."""
        model = self.trainable(start, scorer=True)
        assert model.score is not None
        model.bias = model.score.new_zeros(1).requires_grad_()
        model.features = torch.cat([torch.zeros_like(model.score), torch.ones_like(model.score)])
        return TrainableModel(model, Optimizer(model, self.settings, rate), self.added_tokens)

    def can_continue(self, reward: ModelSource) -> bool:
        """Whether a reward stage's output reads the policy's tokens, and needs no further frozen base."""
        same_base = reward.has_adapter and self.loader.key(reward) == self.loader.key(self.source)
        alike = bool(reward.output) and reward.form == self.source.form and (same_base or self.settings.full)
        return alike and reward.chat().fingerprint == self.chat.fingerprint

    def sampler(self, model: Model) -> Sampler:
        return LocalSampler(model)

    def decoding(self, settings: Generating, policy: Model | None = None) -> Decoding:
        """Unless the user set a limit, it fits the data's responses, and the answers of the untrained `policy`."""
        given = decoding(settings, self.chat, self.limit)
        if settings.max_new_tokens or self.chat.continues_text:
            return given

        room = self.settings.max_length or self.source.context or self.limit
        most = max(given.max_new_tokens, min(self.limit // 2, room - self.longest_prompt))

        def fit() -> int:
            prompts, sampled = [example.prompt for example in self.typical], []
            if policy:
                sampled = answer_length.sampled_lengths(self.sampler(policy), prompts, given, most)
            return answer_length.fitting_limit(self.response_lengths, sampled, given.max_new_tokens, most)

        # With --resume, the prompts may have grown since.
        return replace(given, max_new_tokens=min(self.choices.choose("max_new_tokens", fit), most))

    @cached_property
    def longest_prompt(self) -> int:
        in_data = pyarrow.compute.max(pyarrow.compute.list_value_length(self.train.table["prompt"])).as_py()
        return max([int(in_data), *(len(example.prompt) for example in self.held_out)])

    @cached_property
    def response_lengths(self) -> list[int]:
        """Of the typical examples' responses. In a demonstration of several turns, that of the first."""
        return [
            example.trained.index(False) if False in example.trained else len(response)
            for example in self.typical
            for response in example.responses
        ]

    def scorers(self) -> dict[str, Scorer]:
        return {name: reward.load(self.loader) for name, reward in self.reward.rewards.items()} if self.reward else {}

    def reference_logprobs(self, reference: Model, examples: Sequence[Example]) -> list[torch.Tensor]:
        """[the tokens of all its responses] for each example.

        They are kept on disk a whole step at a time, so that a run which finds them there is the same to the last bit.
        """
        backbone, world = reference.backbone, self.loader.world
        how = str(backbone.placement), backbone.quantize, backbone.full, sorted(backbone.paths)
        passes = backbone.plan.token_budget, torch.get_num_threads(), world.size
        key = "tokens", self.source.identity, how, passes, [(example.prompt, example.responses) for example in examples]

        def work() -> list[str]:
            return [
                b64encode(logprobs.numpy().tobytes()).decode() for logprobs in reference.response_logprobs(examples)
            ]

        stored = remembered(world, "reference", key, work) if examples else []
        return [torch.frombuffer(bytearray(b64decode(text)), dtype=torch.float32) for text in stored]

    def starting_states(self, examples: Corpus | Sequence[Example]) -> list[np.ndarray]:
        """The starting model's last hidden state for each conversation: [responses, H] for each example."""
        return remembered_states(self.loader, self.source, examples)

    def once(self, work: Callable[[], T]) -> T:
        """Done by one process, for all."""
        return self.loader.world.once(work)
