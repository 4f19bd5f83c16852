"""The models that a command has answer prompts, each through its own template or its server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.console import say
from pipeline.data.group import Group, Response, Unusable
from pipeline.distributed.world import World
from pipeline.engine.files.source import ModelSource, locate
from pipeline.engine.loading import ModelLoader
from pipeline.engine.model import Model
from pipeline.episodes.rolling_out import LocalActor, ServedActor, rendered
from pipeline.episodes.toolbox import Toolbox
from pipeline.errors import UserError
from pipeline.sampling.batching import chunk_size
from pipeline.sampling.chat_api import CONTROL_TOKEN
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding, Sampler
from pipeline.sampling.served import ServedModel
from pipeline.sampling.server.frozen import FrozenSamplers
from pipeline.sampling.server.vllm_api import MOST_REQUESTS
from pipeline.settings.inference import ChatSettings, EvalSettings, SampleSettings
from pipeline.settings.parts import Generating, new_tokens
from pipeline.settings.served import ServedName
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens

# Limits on new tokens, for a model that has none of its own.
LONG_ANSWER = 1024
LONG_THOUGHT = 8192
PROMPT_ROOM = 3840  # what a default leaves for the prompt, where the model's context allows it

AnsweringSettings = SampleSettings | EvalSettings | ChatSettings


def decoding_for(settings: Generating, chat: Chat, limit: int, needed: int = 0) -> Decoding:
    most = new_tokens(settings, limit, needed)
    return Decoding(most, chat.stop_tokens, settings.temperature, getattr(settings, "top_p", 1))


def own_limit(source: ModelSource, chat: Chat, settings: AnsweringSettings) -> int:
    """The room that a model's answers need. A limit that it was trained under only ever raises that."""
    trained_under = (limits.get("max_new_tokens", 0) for limits in (source.limits, source.manifest.get("chosen", {})))
    needed: int = max(settings.usual_new_tokens, *trained_under)
    if chat.continues_text:  # which never ends
        return needed
    if chat.reasoning_marks.native:
        return max(needed, LONG_THOUGHT)
    if not isinstance(settings, EvalSettings):
        return needed
    length = settings.max_length or source.context or 4 * LONG_ANSWER
    return max(needed, min(LONG_ANSWER, length // 4))  # since an answer that is cut off is no evidence


@dataclass(frozen=True)
class PromptedModel:
    source: ModelSource
    chat: Chat
    decoding: Decoding
    room: int  # tokens that a prompt may have
    server: FrozenSamplers | None = None  # if a rollout server draws its answers
    toolbox: Toolbox | None = None

    @classmethod
    def of(cls, source: ModelSource, settings: AnsweringSettings, at_least: int = 0) -> "PromptedModel":
        """Unless the settings say otherwise, it has its own system prompt and limits, or `at_least` new tokens."""
        chat = source.chat(settings.template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
        wanted = max(own_limit(source, chat, settings), at_least)
        max_length = getattr(settings, "max_length", None)
        limit = source.length_limit(max_length)
        if not max_length:
            needed = max(source.limits.get("max_length", 0), (settings.max_new_tokens or wanted) + PROMPT_ROOM)
            limit = max(limit, min(needed, source.context or needed))
        how = decoding_for(settings, chat, limit, wanted)
        if not settings.max_new_tokens and not chat.continues_text:
            # A default takes half of the length, or more where prompts are known to fit in the rest.
            trained_with = source.limits.get("max_new_tokens", 0)
            fitting = max(how.max_new_tokens, limit - PROMPT_ROOM, trained_with if trained_with < limit else 0)
            how = replace(how, max_new_tokens=min(wanted, fitting))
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

    def with_toolbox(self, toolbox: Toolbox | None) -> "PromptedModel":
        if toolbox:
            toolbox.require_template(self.chat, self.name)
        elif (lineage := self.source.manifest.get("lineage")) and (tools := lineage[-1].get("tools")):
            say(f"{self.name} was trained with tools ({', '.join(tools)}), and has none. Add --tools or --environment.")
        return replace(self, toolbox=toolbox)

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
        model: Model | None = None
        if self.server:
            sampler: Sampler = self.server.of(self.source, loader.world)
        else:
            model = loader.frozen(self.source)
            sampler = LocalSampler(model)
        limit = self.room + self.max_new_tokens
        return LocalActor(
            model=model, sampler=sampler, chat=self.chat, decoding=self.decoding, toolbox=self.toolbox, limit=limit
        )


class ServedAgent(ServedModel):
    """A served model with the tools, if any, that are called for it here."""

    def __init__(
        self, name: ServedName, settings: SampleSettings | EvalSettings, max_new_tokens: int, toolbox: Toolbox | None
    ) -> None:
        super().__init__(name, settings, max_new_tokens)
        self.toolbox = toolbox


AnyModel = PromptedModel | ServedModel


def actor_for(model: AnyModel, loader: ModelLoader) -> LocalActor | ServedActor:
    return (
        model.actor(loader) if isinstance(model, PromptedModel) else ServedActor(model, loader.world, toolbox_of(model))
    )


def toolbox_of(model: AnyModel) -> Toolbox | None:
    return model.toolbox if isinstance(model, PromptedModel | ServedAgent) else None


def local_models(models: Sequence[AnyModel]) -> list[PromptedModel]:
    return [model for model in models if isinstance(model, PromptedModel)]


def served_models(models: Sequence[AnyModel]) -> list[ServedModel]:
    return [model for model in models if isinstance(model, ServedModel)]


def prompts_between_saves(settings: SampleSettings | EvalSettings, world: World, responses: int = 0) -> int:
    """`responses` are those that a prompt gets at a time, if not all of the settings'."""
    responses = responses or settings.responses
    if settings.rollout_server:  # whatever this machine has
        return settings.checkpoint_every or MOST_REQUESTS // responses
    return settings.checkpoint_every or chunk_size(world, responses)


def find_models(
    names: Sequence[str], settings: SampleSettings | EvalSettings, toolbox: Toolbox | None = None
) -> list[AnyModel]:
    """A model on trial keeps its own limit. Any other may write as many tokens as the wordiest of the local ones."""
    local_names = [name for name in names if not isinstance(name, ServedName)]
    sources = [locate(name, settings.trust_remote_code).require_generator() for name in local_names]
    local = [PromptedModel.of(source, settings) for source in sources]
    is_trial = isinstance(settings, EvalSettings)
    usual = settings.max_new_tokens or LONG_ANSWER
    most = max((model.max_new_tokens for model in local), default=usual)
    for place, model in enumerate(local):
        is_baseline = place == 0 and names[0] == local_names[0] == getattr(settings, "baseline", None)
        if model.max_new_tokens < most and (is_baseline or not is_trial):
            local[place] = PromptedModel.of(model.source, settings, most)
    served = [name for name in names if isinstance(name, ServedName)]
    if served and (settings.template == "none" or any(model.chat.continues_text for model in local)):
        raise UserError(f"{served[0].model} is served, so it answers messages and cannot just continue text.")
    if served and CONTROL_TOKEN.search(settings.system_prompt or ""):
        raise UserError("--system-prompt spells a control token. Take that out of it.")
    if len({(name, name.endpoint.whole) for name in served}) > len(set(served)):
        raise UserError("Two served models differ only in the hidden part of their URLs. Give each a ,version=NAME.")
    most = max(most, usual) if is_trial else most
    if settings.rollout_server:
        server = FrozenSamplers(settings, [(model.source, model.chat) for model in local])
        local = [replace(model, server=server) for model in local]
    in_order = (model.with_toolbox(toolbox) for model in local)
    return [
        ServedAgent(name, settings, most, toolbox) if isinstance(name, ServedName) else next(in_order) for name in names
    ]
