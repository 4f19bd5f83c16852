"""The models that a command has answer prompts, each through its own template or its server."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.group import Group, Response, Unusable
from pipeline.engine.files.source import ModelSource, locate
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.rolling_out import LocalActor, ServedActor, rendered
from pipeline.errors import UserError
from pipeline.sampling.chat_api import CONTROL_TOKEN
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding
from pipeline.sampling.served import ServedModel
from pipeline.settings.inference import ChatSettings, EvalSettings, SampleSettings
from pipeline.settings.parts import Generating, new_tokens
from pipeline.settings.served import ServedName
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens

SERVED_NEW_TOKENS = 1024  # by default, where no local model sets the limit. A reply that is cut off is paid for too


def decoding_for(settings: Generating, chat: Chat, limit: int, models: Sequence[ModelSource] = ()) -> Decoding:
    """By default there is room for the answers of each of these models, as far as its training found their length."""
    needed = max((model.manifest.get("chosen", {}).get("max_new_tokens", 0) for model in models), default=0)
    most = new_tokens(settings, limit, needed)
    return Decoding(most, chat.stop_tokens, settings.temperature, getattr(settings, "top_p", 1))


@dataclass(frozen=True)
class PromptedModel:
    source: ModelSource
    chat: Chat
    decoding: Decoding
    room: int  # tokens that a prompt may have

    @classmethod
    def of(
        cls, source: ModelSource, settings: SampleSettings | EvalSettings | ChatSettings, rivals: Sequence[ModelSource]
    ) -> "PromptedModel":
        """All `rivals` get the room that the wordiest of them needs."""
        chat = source.chat(settings.template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
        limit = source.length_limit(getattr(settings, "max_length", None))
        how = decoding_for(settings, chat, limit, rivals)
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
            tokens = rendered(self.chat, group)
        except Unusable:
            return []
        return tokens if len(tokens) <= self.room else []

    def response(self, group: Group, tokens: Tokens) -> Response:
        return self.chat.response(self.prompt(group), tokens, group)

    def actor(self, loader: ModelLoader) -> LocalActor:
        model = loader.frozen(self.source)
        return LocalActor(model=model, sampler=LocalSampler(model), chat=self.chat, decoding=self.decoding)


AnyModel = PromptedModel | ServedModel


def actor_for(model: AnyModel, loader: ModelLoader) -> LocalActor | ServedActor:
    return ServedActor(model, loader.world) if isinstance(model, ServedModel) else model.actor(loader)


def local_models(models: Sequence[AnyModel]) -> list[PromptedModel]:
    return [model for model in models if isinstance(model, PromptedModel)]


def served_models(models: Sequence[AnyModel]) -> list[ServedModel]:
    return [model for model in models if isinstance(model, ServedModel)]


def find_models(names: Sequence[str], settings: SampleSettings | EvalSettings) -> list[AnyModel]:
    """A served one may write as many tokens as any of the local ones."""
    local_names = [name for name in names if not isinstance(name, ServedName)]
    sources = [locate(name, settings.trust_remote_code).require_generator() for name in local_names]
    local = [PromptedModel.of(source, settings, sources) for source in sources]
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
