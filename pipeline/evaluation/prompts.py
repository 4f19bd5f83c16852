"""Prompts that several models are to answer, each through its own template."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.console import say
from pipeline.data.group import Group, Response, Unusable
from pipeline.engine.source import ModelSource, locate
from pipeline.sampling.sampler import Decoding
from pipeline.settings.inference import EvalSettings, SampleSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens
from pipeline.training.inputs import Data, decoding


@dataclass(frozen=True)
class PromptedModel:
    source: ModelSource
    chat: Chat
    decoding: Decoding
    room: int  # tokens that a prompt may have

    @classmethod
    def named(cls, names: Sequence[str], settings: SampleSettings | EvalSettings) -> list["PromptedModel"]:
        sources = [locate(name, settings.trust_remote_code).require_generator() for name in names]
        return [cls.of(source, settings.template, settings, sources) for source in sources]

    @classmethod
    def of(
        cls, source: ModelSource, template: str, settings: SampleSettings | EvalSettings, rivals: Sequence[ModelSource]
    ) -> "PromptedModel":
        """All `rivals` get the room that the wordiest of them needs."""
        chat = source.chat(template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
        limit = source.length_limit(settings.max_length)
        how = decoding(settings, chat, limit, rivals)
        return cls(source, chat, how, limit - how.max_new_tokens)

    def prompt(self, group: Group) -> Tokens:
        """Empty if this model cannot take the prompt."""
        try:
            tokens = self.chat.prompt(group.prompt, group.tools, group.chat_template_kwargs)
        except Unusable:
            return []
        return tokens if len(tokens) <= self.room else []

    def response(self, group: Group, tokens: Tokens) -> Response:
        return self.chat.response(self.prompt(group), tokens, group)


def prompt_corpus(data: Data, models: Sequence[PromptedModel], settings: SampleSettings | EvalSettings) -> Corpus:
    """Tokenised for the model with the least room, so that all models skip or shorten the same prompts."""
    tightest = min(models, key=lambda model: model.room)
    return data.corpus("ppo", tightest.chat, tightest.room, settings)


def common_system_prompt(models: Sequence[PromptedModel]) -> str:
    """Where all that have one agree, it goes to every model and to the judge. Otherwise each model keeps its own."""
    different = {model.chat.system_prompt for model in models} - {""}
    if len(different) > 1:
        say("The models have different system prompts. Each answers under its own, and no judge is shown any.")
    return different.pop() if len(different) == 1 else ""
