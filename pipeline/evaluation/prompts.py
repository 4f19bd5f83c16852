"""Prompts that several models are to answer, each through its own template or its server."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.console import say
from pipeline.data.group import Group, Response, Unusable
from pipeline.engine.files.source import ModelSource, locate
from pipeline.errors import UserError
from pipeline.evaluation.names import numbered, short_names
from pipeline.running.inputs import Data, decoding
from pipeline.sampling.chat_api import CONTROL_TOKEN, obstacle
from pipeline.sampling.sampler import Decoding
from pipeline.sampling.served import ServedModel
from pipeline.settings.inference import EvalSettings, SampleSettings
from pipeline.settings.served import ServedName
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens

SERVED_NEW_TOKENS = 1024  # by default, where no local model sets the limit. A reply that is cut off is paid for too


@dataclass(frozen=True)
class PromptedModel:
    source: ModelSource
    chat: Chat
    decoding: Decoding
    room: int  # tokens that a prompt may have

    @classmethod
    def of(
        cls, source: ModelSource, template: str, settings: SampleSettings | EvalSettings, rivals: Sequence[ModelSource]
    ) -> "PromptedModel":
        """All `rivals` get the room that the wordiest of them needs."""
        chat = source.chat(template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
        limit = source.length_limit(settings.max_length)
        how = decoding(settings, chat, limit, rivals)
        return cls(source, chat, how, limit - how.max_new_tokens)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def identity(self) -> str:
        return self.source.identity

    @property
    def template(self) -> str:
        return self.chat.template

    @property
    def system_prompt(self) -> str:
        return self.chat.system_prompt

    @property
    def max_new_tokens(self) -> int:
        return self.decoding.max_new_tokens

    def takes(self, group: Group) -> bool:
        return bool(self.prompt(group))

    def prompt(self, group: Group) -> Tokens:
        """Empty if this model cannot take the prompt."""
        try:
            tokens = self.chat.prompt(group.prompt, group.tools, group.chat_template_kwargs)
        except Unusable:
            return []
        return tokens if len(tokens) <= self.room else []

    def response(self, group: Group, tokens: Tokens) -> Response:
        return self.chat.response(self.prompt(group), tokens, group)


AnyModel = PromptedModel | ServedModel


def local_models(models: Sequence[AnyModel]) -> list[PromptedModel]:
    return [model for model in models if isinstance(model, PromptedModel)]


def served_models(models: Sequence[AnyModel]) -> list[ServedModel]:
    return [model for model in models if isinstance(model, ServedModel)]


def model_names(models: Sequence[AnyModel]) -> list[str]:
    """A served model's name is no path, so it stays whole."""
    shortened = iter(short_names([model.name for model in local_models(models)]))
    return numbered([model.name.model if isinstance(model, ServedModel) else next(shortened) for model in models])


def find_models(names: Sequence[str], settings: SampleSettings | EvalSettings) -> list[AnyModel]:
    local_names = [name for name in names if not isinstance(name, ServedName)]
    sources = [locate(name, settings.trust_remote_code).require_generator() for name in local_names]
    local = [PromptedModel.of(source, settings.template, settings, sources) for source in sources]
    return with_served(names, local, settings)


def with_served(
    names: Sequence[str], local: Sequence[PromptedModel], settings: SampleSettings | EvalSettings
) -> list[AnyModel]:
    """A model for each name, given the local ones in order. A served one may write as many tokens as any of those."""
    served = [name for name in names if isinstance(name, ServedName)]
    if served and (settings.template == "none" or any(model.chat.continues_text for model in local)):
        raise UserError(f"{served[0].model} is served, so it answers messages and cannot just continue text.")
    if served and CONTROL_TOKEN.search(settings.system_prompt or ""):
        raise UserError("--system-prompt spells a control token. Take that out of it.")
    if len({(name, name.endpoint.whole) for name in served}) > len(set(served)):
        raise UserError("Two served models differ only in the hidden part of their URLs. Give each a ,version=NAME.")
    most = max((model.max_new_tokens for model in local), default=settings.max_new_tokens or SERVED_NEW_TOKENS)
    in_order = iter(local)
    return [ServedModel(name, settings, most) if isinstance(name, ServedName) else next(in_order) for name in names]


def prompt_corpus(data: Data, models: Sequence[AnyModel], settings: SampleSettings | EvalSettings) -> Corpus:
    """Tokenised for the local model with the least room, so that all models skip or shorten the same prompts."""
    if tightest := min(local_models(models), key=lambda model: model.room, default=None):
        corpus = data.corpus("ppo", tightest.chat, tightest.room, settings)
    else:
        if settings.max_length or settings.keep_latest_turns or settings.template != "auto":
            say("--max-length, --keep-latest-turns and --template apply to local models only. Prompts are sent whole.")
        corpus = data.corpus("ppo", None, 0, settings)
    if served_models(models):
        require_sendable(corpus, settings.max_skipped)
    return corpus


def require_sendable(corpus: Corpus, max_skipped: float) -> None:
    causes = Counter(cause for example in corpus if example.group and (cause := obstacle(example.group)))
    if not (lost := causes.total()):
        return
    reasons = " and ".join(f"{count:,} {cause}" for cause, count in causes.items())
    text = f"{lost:,} of {len(corpus):,} prompts cannot go to a served model as they are: {reasons}."
    if lost == len(corpus):
        raise UserError(f"{text} Give other prompts, or a local model.")
    if lost > max_skipped * len(corpus):
        raise UserError(f"{text} Accept the loss with --max-skipped {math.ceil(100 * lost / len(corpus)) / 100}.")
    say(f"{text} They are left out.")


def common_system_prompt(models: Sequence[AnyModel]) -> str:
    """Where all that have one agree, it goes to every model and to the judge. Otherwise each model keeps its own."""
    different = {model.system_prompt for model in models} - {""}
    if len(different) > 1:
        say("The models have different system prompts. Each answers under its own, and no judge is shown any.")
    return different.pop() if len(different) == 1 else ""


def system_prompts_of(sources: Sequence[ModelSource], given: str | None) -> set[str]:
    """The command's, and those that these models were trained under."""
    return {given or "", *(source.chat().system_prompt for source in sources if source.output)} - {""}
