"""One episode with tools, turn by turn. A sampler or a server drives it as a `LiveDialogue`."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from pipeline.data.group import Group, Message, Response, Unusable
from pipeline.distributed.world import World
from pipeline.endpoints import Ending
from pipeline.episodes.environment_copies import packed, unpacked
from pipeline.episodes.episode import Episode
from pipeline.episodes.sessions import Session, TurnReply, too_large
from pipeline.episodes.tool_health import ToolFailed
from pipeline.episodes.toolbox import REPLY_AS_USER, Toolbox
from pipeline.episodes.workers import in_background
from pipeline.hashing import number
from pipeline.sampling.chat_api import as_sendable
from pipeline.sampling.dialogues import Cue
from pipeline.sampling.sampler import Sample
from pipeline.sampling.served import Reply
from pipeline.tokenization.between_turns import attempts_call, tokens_between
from pipeline.tokenization.messages import followed_by
from pipeline.tokenization.renderer import MALFORMED, Chat
from pipeline.tokenization.rows import Tokens
from pipeline.users_code import tool_files
from pipeline.waiting import GaveUp

Stop = ToolFailed | GaveUp


class Play:
    """What is the same for every kind of model.

    Nothing here raises for the environment's failure. Other processes may be waiting, so it is kept as the `result`.
    """

    def __init__(self, group: Group, seed: int, session: Session, is_chat: bool = False) -> None:
        """In a chat, a person is the user, and the session outlasts the episode."""
        self.session, self.seed, self.is_chat = session, seed, is_chat
        self.episode = Episode(group=group, is_agent=True)
        self.reply: Future[Any] = in_background(partial(session.begin, group))
        self.is_reply_read = False
        self.reward: Future[float | None] | None = None  # from the end of the episode on
        self.stop: Stop | None = None

    @property
    def group(self) -> Group:
        assert self.episode.group
        return self.episode.group

    @property
    def is_last_turn(self) -> bool:
        return len(self.episode.own_turns) >= self.session.toolbox.max_turns

    def cue(self) -> Cue | None:
        if not self.is_reply_read:
            try:
                (self.go_on if self.episode.turns else self.begin)(self.reply.result())
            except (ToolFailed, GaveUp) as stop:
                self.stop = stop
            self.is_reply_read = True
        if self.stop or self.reward:
            return None
        turn = len(self.episode.own_turns)
        return self.cue_with(number(self.seed, turn) if turn else self.seed)

    def cue_with(self, seed: int) -> Cue:
        return Cue([], seed, 0)

    def begin(self, asked: Message | None) -> None:
        if asked:
            group = replace(self.group, prompt=[*self.group.prompt[:-1], asked])
            self.episode = replace(self.episode, group=group, asked=asked)

    def go_on(self, replies: list[TurnReply]) -> None:
        if replies and not self.is_last_turn:
            self.add(replies)
        else:
            self.end()

    def add(self, replies: list[TurnReply], tokens: Sequence[int] = ()) -> None:
        calls = [*self.episode.calls, *(reply.call for reply in replies if reply.call)]
        self.episode = replace(self.episode.followed_by([reply.message for reply in replies], tokens), calls=calls)

    def answer(self, is_malformed: bool) -> bool:
        """Starts the reply to the model's last turn, unless that ends the episode."""
        turn, environment = self.episode.turns[-1].message, self.session.chosen
        is_malformed = is_malformed and bool(self.group.tools)
        calls = bool(turn.get("tool_calls")) or is_malformed
        has_user = environment and environment.has(REPLY_AS_USER) and not self.is_chat
        if not self.episode.stopped or not (calls or has_user):
            self.end()
        elif calls and self.is_last_turn:  # as in TRL, a call whose result nobody could read is not made
            self.end(ending=Ending.CUT_OFF, is_out_of_turns=True)
        else:
            self.reply = in_background(partial(self.session.replies_to, turn, is_malformed))
            self.is_reply_read = False
        return not self.reward

    def end(self, **changes: Any) -> None:
        self.episode = replace(self.episode, **changes)
        self.reward = in_background((lambda: None) if self.is_chat else self.session.reward)

    def result(self) -> Episode | Stop:
        try:
            reward = self.reward.result() if self.reward else None
        except (ToolFailed, GaveUp) as stop:
            return stop
        return self.stop or replace(self.episode, environment=self.session.environment, environment_reward=reward)

    def close(self) -> None:
        if not self.is_chat:
            self.session.close()


class Watchers(NamedTuple):
    on_token: Callable[[Tokens], None] | None = None
    on_reply: Callable[[Episode], None] | None = None


class LocalPlay(Play):
    """Its tokens only ever grow at their end."""

    def __init__(
        self, *given: Any, chat: Chat, prompt: Tokens, max_new_tokens: int, limit: int, watchers: Watchers
    ) -> None:
        """`prompt` is the group's, before the environment has added to it. `limit` is of all the episode's tokens."""
        super().__init__(*given)
        self.episode = replace(self.episode, tokens=prompt)
        self.chat, self.max_new_tokens, self.watchers = chat, max_new_tokens, watchers
        self.limit = max(limit, len(prompt) + max_new_tokens)  # a teacher's prompt may be longer than its student's

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.episode.tokens)

    def cue_with(self, seed: int) -> Cue:
        return Cue(self.episode.tokens, seed, min(self.max_new_tokens, self.tokens_left), self.watchers.on_token)

    def begin(self, asked: Message | None) -> None:
        super().begin(asked)
        if not asked:
            return
        try:
            tokens = self.chat.prompt(self.group.prompt, self.group.tools, self.group.chat_template_kwargs)
        except Unusable as reason:
            raise ToolFailed(f"The text from the environment's `reset` cannot be used: {reason}.") from None
        self.episode = replace(self.episode, tokens=tokens)
        if self.tokens_left < 1:
            raise ToolFailed(
                f"With the text from the environment's `reset`, a prompt has {len(tokens):,} tokens, and the limit is "
                f"{self.limit:,}. Shorten that text, or raise --max-length."
            )

    def hear(self, turn: Sample) -> bool:
        group = self.group
        if self.episode.turns:  # a start of the answer in the prompt belongs to the first turn alone
            group = replace(group, prompt=[self.episode.turns[-1].message])
        response = self.chat.response(self.episode.tokens, turn.tokens, group)
        self.episode = self.episode.answered(response, turn)
        return self.answer(attempts_call(self.chat, response.message))

    def add(self, replies: list[TurnReply], tokens: Sequence[int] = ()) -> None:
        """Results may take half of the room that is left, so that the model can still answer."""
        try:
            tokens = self.tokens_for(replies)
            for place in sorted(range(len(replies)), key=lambda place: -len(replies[place].message["content"])):
                message, call = replies[place]
                if 2 * len(tokens) <= self.tokens_left:
                    break
                if call and len((error := too_large(message)).message["content"]) < len(message["content"]):
                    replies[place] = error if not call.failure else replies[place]
                    tokens = self.tokens_for(replies)
        except Unusable as reason:  # such as several calls in a turn, for a template that can show only one
            return self.end(ending=Ending.CUT_OFF, cause=str(reason))
        if len(tokens) >= self.tokens_left:
            return self.end(ending=Ending.CUT_OFF)
        super().add(replies, tokens)
        if self.watchers.on_reply:
            self.watchers.on_reply(self.episode)

    def tokens_for(self, replies: Sequence[TurnReply]) -> Tokens:
        steps = [*(turn.message for turn in self.episode.turns), *(reply.message for reply in replies)]
        return tokens_between(self.chat, self.group, steps, self.episode.tokens[-1])


class ServedPlay(Play):
    """Each turn is one request, which holds the conversation so far."""

    @property
    def conversation(self) -> Group:
        steps = [turn.message for turn in self.episode.turns]
        return replace(self.group, prompt=as_sendable(followed_by(self.group.prompt, steps)))

    def hear(self, turn: Reply) -> bool:
        response: Response = turn.response
        earlier = self.episode.usage
        is_counted = turn.tokens and (earlier or not self.episode.turns)
        usage = {name: earlier.get(name, 0) + count for name, count in turn.tokens.items()} if is_counted else {}
        answered = self.episode.answered(response)
        self.episode = replace(answered, ending=turn.ending, cause=turn.cause, served_as=turn.served_as, usage=usage)
        return self.answer(MALFORMED in response.flags)


P = TypeVar("P", bound=Play)


def played(
    own: Sequence[int],
    plays_of: Callable[[int], list[P]],
    converse: Callable[[Sequence[P]], None],
    toolbox: Toolbox,
    world: World,
) -> list[list[Episode]]:
    """The episodes of all tasks, of which this process plays its `own`. Every process calls this together."""
    plays = {index: plays_of(index) for index in own}
    all_plays = [play for of_task in plays.values() for play in of_task]
    try:
        converse(all_plays)
        results = {index: [play.result() for play in of_task] for index, of_task in plays.items()}
    finally:
        for play in all_plays:
            play.close()
    if world.size > 1:
        results = from_all_processes(results, toolbox, world)
    in_order = [results[index] for index in sorted(results)]
    for result in chain(*in_order):
        if not isinstance(result, Episode):
            raise result
    episodes = [[result for result in of_task if isinstance(result, Episode)] for of_task in in_order]
    toolbox.health.note(chain(*episodes))
    return episodes


Results = dict[int, list[Episode | Stop]]  # by task


def from_all_processes(own: Results, toolbox: Toolbox, world: World) -> Results:
    def with_environments(results: Results, change: Callable[[Any, type], Any]) -> Results:
        def changed(each: Episode | Stop) -> Episode | Stop:
            if not (isinstance(each, Episode) and each.group and (chosen := toolbox.environment_of(each.group))):
                return each
            return replace(each, environment=change(each.environment, chosen.kind))

        return {index: list(map(changed, of_task)) for index, of_task in results.items()}

    # Pickle looks for an attribute's class there, and a callback may have loaded the same file again.
    sys.modules.update({module.__name__: module for module in tool_files.get(world, {}).values()})
    parts = world.gather(with_environments(own, lambda environment, _: packed(environment)))
    gathered = {index: found for part in parts for index, found in part.items()}
    return with_environments(gathered, lambda attributes, kind: unpacked(kind, attributes))
