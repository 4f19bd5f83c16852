"""The one renderer: messages become the tokens that are trained on, scored and generated from."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken
from transformers.utils import chat_template_utils

from pipeline.data.group import Message, Response, Unusable, assistant, user
from pipeline.data.stats import TEMPLATE
from pipeline.errors import UserError, first_line
from pipeline.hashing import digest
from pipeline.tokenization import templates

Tools = list[dict[str, Any]] | None

# Unicode non-characters. Where a message spells a control token, BREAK is inserted so that it stays plain text.
BREAK = "\ufdd0\ufdd1\ufdd0"
ALIAS = "\ufdd2\ufdd3{}\ufdd2"
RESERVED = re.compile("\ufdd0\ufdd1\ufdd0|\ufdd2\ufdd3|[\ud800-\udfff]")
ANCHORS = ("\ufdd4", "\x00", "\n")  # characters that hardly ever merge with what follows
MARK, ASKED = "Zq7mark", "Zq7asked"
PROBE = [user("a"), assistant(MARK), user(ASKED)]


class Turn(NamedTuple):
    prompt: list[int]  # exactly what generation starts from
    response: list[int]  # up to and including the stop token, if it finished
    whole: list[int]  # the finished conversation, as `apply_chat_template` gives it


def choose_template(tokenizer: Any, choice: str) -> str:
    has_markers = all(marker in tokenizer.get_added_vocab() for marker in templates.CHATML_MARKERS)
    if choice == "auto" and tokenizer.chat_template:
        return str(tokenizer.get_chat_template())
    if choice == "auto":
        choice = "chatml" if has_markers else "plain"
    if choice == "chatml" and not has_markers:
        raise UserError("This vocabulary has no ChatML markers, and it is never resized. Use --template plain.")
    if choice not in templates.SUPPLIED:
        if not Path(choice).is_file():
            raise UserError(f"The template '{choice}' is not auto, chatml, plain, none or the path of a Jinja file.")
        return Path(choice).read_text(encoding="utf-8-sig", errors="replace")
    if choice != "chatml" and tokenizer.eos_token is None:
        raise UserError(f"{tokenizer.name_or_path} has no end-of-sequence token, so it cannot learn to stop.")
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return ("{{ bos_token }}" if starts_with_bos else "") + templates.SUPPLIED[choice]


def give_two_parts(tokenizer: Any) -> None:
    """The template for a model with an encoder. BERT's name for the end of a sequence is SEP."""
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
    first, *_ = tokens = tokenizer("a")["input_ids"]
    ordinary = {getattr(tokenizer, f"{name}_token_id") for name in ("bos", "cls", "eos", "sep", "unk")}
    if set(tokens) & set(tokenizer.all_special_ids) - ordinary:
        raise UserError(
            f"{tokenizer.name_or_path} needs language tokens, which align does not give. Choose another model."
        )
    start = next(
        (f"{{{{ {name}_token }}}}" for name in ("bos", "cls") if getattr(tokenizer, f"{name}_token_id") == first), ""
    )
    tokenizer.chat_template = start + templates.TWO_PARTS


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """For a template with no system role, open the first question with the system's text, as Gemma 3 does."""
    system, *rest = messages
    first = next(index for index, message in enumerate(rest) if message["role"] == "user")
    rest[first] = rest[first] | {"content": f"{system['content']}\n\n{rest[first]['content']}"}
    return rest


class Chat:
    def __init__(self, tokenizer: Any, template: str = "auto", stop_tokens: Iterable[int] = ()) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{tokenizer.name_or_path} has no tokenizer.json. Save its fast tokenizer beside it.")
        self.tokenizer = tokenizer
        tokenizer.chat_template = self.template = choose_template(tokenizer, template)
        self.continues_text = self.template.endswith(templates.NONE)
        self.has_two_parts = self.template.endswith(templates.TWO_PARTS)
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.direct: Callable[..., str] | None = None
        try:
            self.sample = self.apply([*PROBE, assistant(MARK)], None, generation=False)
            opening = self.apply(PROBE, None, generation=True)
        except Unusable as reason:
            raise UserError(f"A plain conversation does not render: {reason}. Try --template plain.") from None
        if ASKED not in opening or MARK not in self.sample.rpartition(ASKED)[2]:
            raise UserError("The chat template leaves out the text of messages. Try --template plain.")
        self.cue = opening.rpartition(ASKED)[2]
        self.direct = self.shortcut(opening)
        declared = {tokenizer.eos_token_id, *stop_tokens} - {None}
        self.control: dict[int, AddedToken] = {
            index: token
            for index, token in self.backend.get_added_tokens_decoder().items()
            if token.special or index in declared or self.marks_turns(token.content, opening)
        }
        spellings = sorted((token.content for token in self.control.values()), key=len, reverse=True)
        self.spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        closing = [index for index in self.encode(self.sample.rpartition(MARK)[2]) if index in self.control]
        # A declared stop token ends the turn if it closes every reply. Phi's EOS closes only the conversation.
        between = self.encode(opening.rpartition(MARK)[2])
        candidates = [*(index for index in closing if index in declared and index in between), *closing]
        self.end_of_turn: int = candidates[0] if candidates else tokenizer.eos_token_id
        if self.end_of_turn is None:
            raise UserError(f"{tokenizer.name_or_path} has no end-of-sequence token, so it cannot learn to stop.")
        self.stop_tokens = sorted({self.end_of_turn, *declared})
        self.endings = {self.end_of_turn} | (declared & self.control.keys())
        self.closing_stops = max(1, sum(index in self.endings for index in closing))
        self.markers = sorted(
            {index for index in self.encode(self.sample) if index in self.control} | {self.end_of_turn}
        )
        self.unknown = tokenizer.unk_token_id if self.has_two_parts else None  # decoders fall back on bytes
        self.choose_padding()

    def marks_turns(self, spelling: str, opening: str) -> bool:
        """Whether a token is a role marker, which some vocabularies do not flag as special.

        Reasoning tags do not count, because messages may contain them.
        """
        if "think" in spelling.lower() or not re.fullmatch(r"[<\[].+[>\]]", spelling):
            return False
        return spelling in opening or (spelling[1] in "|\uff5c" and spelling in self.template)

    def shortcut(self, opening: str) -> Callable[..., str] | None:
        """Call the compiled template directly. On short rows, most of `apply_chat_template`'s time is overhead."""
        compile_template = getattr(chat_template_utils, "_compile_jinja_template", None)
        if compile_template is None or not self.tokenizer.apply_chat_template.__module__.endswith("utils_base"):
            return None
        render = partial(compile_template(self.template).render, tools=None, documents=None)
        direct = partial(render, **self.tokenizer.special_tokens_map)
        return direct if direct(messages=PROBE, add_generation_prompt=True) == opening else None

    def choose_padding(self) -> None:
        """Stock classifiers score the last non-padding token, so the pad token must not be the one that ends a chat."""
        last = self.encode(self.sample)[-1]
        special = [index for index, token in sorted(self.control.items()) if token.special]
        unused = [index for index in special if index not in self.markers]
        choices = [self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, *unused]
        self.pad: int = next((index for index in choices if index not in (None, last)), last)
        self.tokenizer.pad_token = self.backend.id_to_token(self.pad)

    @cached_property
    def fingerprint(self) -> str:
        # The sample is included because some templates print today's date.
        return digest(self.backend.to_str(), self.template, self.sample, self.stop_tokens, self.pad)

    def prompt(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self.encode(self.render(messages, tools, generation=True))

    def whole(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self.encode(self.render(messages, tools, generation=False))

    def scored(self, whole: list[int]) -> list[int]:
        """What a reward model reads: the conversation up to the token that a stock classifier would score."""
        end = len(whole)
        while end > 1 and whole[end - 1] == self.pad:
            end -= 1
        return whole[:end]

    def turns(self, messages: Sequence[Message], responses: Sequence[Response], tools: Tools = None) -> list[Turn]:
        opening = self.render(messages, tools, generation=True)
        prompt = self.encode(opening)
        result = []
        for response in responses:
            text = self.render([*messages, response.message], tools, generation=False)
            whole = self.encode(text)
            if whole[: len(prompt)] == prompt:
                tokens = whole[len(prompt) :]
            else:
                tokens = self.encode_continuation(self.continuation(opening, text, response.message))
            # Counted from the end, since a template may close the reasoning with the token that closes the turn.
            stops = [index for index, token in enumerate(tokens) if token in self.endings]
            stop = stops[-self.closing_stops :][0] if stops else len(tokens)
            ending = (tokens[stop : stop + 1] or [self.end_of_turn]) if response.finished else []
            result.append(Turn(prompt, tokens[:stop] + ending, whole))
        return result

    def continuation(self, opening: str, text: str, message: Message) -> str:
        """The response's text, for when the finished conversation's tokens do not start with the prompt's."""
        if text.startswith(opening):
            return text[len(opening) :]
        if self.cue.strip() and opening.endswith(self.cue) and text.count(self.cue) >= opening.count(self.cue):
            return text.split(self.cue, opening.count(self.cue))[-1]  # only earlier turns are rendered differently
        # The template's generation prompt holds something that it leaves out of finished turns.
        if not opening.rstrip().endswith("<think>"):
            return self.body(opening, text, message)
        reasoning, closed, answer = self.protect(message["content"]).partition("</think>")
        reasoning = reasoning.lstrip().removeprefix("<think>") if closed else message.get("reasoning_content", "")
        closes_at = text.rfind("</think>")
        shared = commonprefix([opening, text])  # noqa: RUF071 (texts, not paths)
        if not reasoning.strip() and closes_at >= len(shared) - 1:
            return text[closes_at:]
        if not closed:
            reasoning, answer = self.protect(reasoning), self.body(opening, text, message)
        elif message.get("tool_calls"):
            answer = self.body(opening, text, message).rpartition("</think>")[2]
        return f"{reasoning.strip()}\n</think>\n\n{answer.lstrip()}"

    def body(self, opening: str, text: str, message: Message) -> str:
        """A message's text and tool calls, without the header that the template puts before a finished turn."""
        if not message.get("tool_calls"):
            return str(self.protect(message["content"]))
        header = self.sample.rpartition(ASKED)[2].partition(MARK)[0]
        before = opening.removesuffix(self.cue) + header
        if not opening.endswith(self.cue) or not text.startswith(before):
            raise Unusable(f"{TEMPLATE} writes tool calls without its generation prompt")
        return text[len(before) :]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=False))

    def response(self, prompt: Sequence[int], tokens: Sequence[int]) -> Response:
        """Sampled tokens as a message. They are decoded after the prompt, which keeps a leading space."""
        stopped = bool(tokens) and tokens[-1] in self.stop_tokens
        without_stop = tokens[:-1] if stopped else tokens
        text = self.decode([*prompt, *without_stop])[len(self.decode(prompt)) :]
        content = text if self.continues_text else text.strip()
        return Response(assistant(content), finished=stopped or self.continues_text, tokens=tuple(tokens))

    def render(self, messages: Sequence[Message], tools: Tools, generation: bool) -> str:
        if messages[0]["role"] == "system" and "system" in self.dropped:
            messages = fold_system(messages)
        if tools or any(len(message) > 2 or message["role"] not in ("user", "assistant") for message in messages):
            used = {
                "later system messages": any(message["role"] == "system" for message in messages[1:]),
                "tools": bool(tools),
                "tool calls": any(message.get("tool_calls") for message in messages),
                "tool results": any(message["role"] == "tool" for message in messages),
            }
            if feature := next((feature for feature in self.dropped if used.get(feature)), None):
                raise Unusable(f"{TEMPLATE} cannot show {feature}")
        protected = [{name: self.protect(value) for name, value in message.items()} for message in messages]
        return self.apply(protected, self.protect(tools), generation)

    def apply(self, messages: list[Message], tools: Tools, generation: bool) -> str:
        try:
            if self.direct and not tools and all(len(message) == 2 for message in messages):
                return self.direct(messages=messages, add_generation_prompt=generation)
            rendered = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=generation, tokenize=False
            )
        except Exception as error:  # a template is a program, so it can raise any exception
            raise Unusable(f"{TEMPLATE} refuses it: {first_line(error)[:100]}") from None
        return str(rendered)

    @cached_property
    def dropped(self) -> list[str]:
        """The features of a conversation that this template silently leaves out."""
        schema = {"name": "f", "description": MARK, "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": schema}]

        def call(name: str) -> Message:
            function = {"name": name, "arguments": {}}
            return assistant("") | {"tool_calls": [{"type": "function", "id": "123456789", "function": function}]}

        system = {"role": "system", "content": MARK}
        result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": MARK}
        probes: dict[str, tuple[list[Message], Tools]] = {
            "system": ([system, user("a"), assistant("b")], None),
            "later system messages": ([user("a"), assistant("b"), system, user("c"), assistant("d")], None),
            "tools": ([user("a"), assistant("b")], tools),
            "tool calls": ([user("a"), call(MARK)], None),
            "tool results": ([user("a"), call("f"), result, assistant("b")], None),
        }
        missing = []
        for feature, (messages, offered) in probes.items():
            try:
                if MARK not in self.apply(messages, offered, generation=False):
                    missing.append(feature)
            except Unusable:
                # A refused system message is folded into the first question. For the other features, a row that
                # uses one is skipped with the template's own error message.
                if feature == "system":
                    missing.append(feature)
        return missing

    def protect(self, value: Any) -> Any:
        """Break up the spellings of control tokens in every string of a message."""
        if isinstance(value, str):
            if not value.isascii() and RESERVED.search(value):
                raise Unusable("broken Unicode")
            return self.spelling.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, list):
            return [self.protect(item) for item in value]
        if isinstance(value, dict):
            return {self.protect(name): self.protect(item) for name, item in value.items()}
        return value

    def encode(self, text: str) -> list[int]:
        if BREAK in text:
            return self.encode_literally(text)
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise text as following other tokens, without the space that some tokenizers put before a start."""
        for anchor in ANCHORS:
            lead, tokens = self.encode(anchor), self.encode(anchor + text)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        raise Unusable("the response cannot be tokenised apart from its prompt")

    def encode_literally(self, text: str) -> list[int]:
        """The template's control tokens go in under aliases, so that their usual spellings can be plain text."""
        twin, real = self.twin
        aliased = self.spelling.sub(lambda match: ALIAS.format(self.backend.token_to_id(match[0])), text)
        tokens: list[int] = []
        for token in twin.encode(aliased.replace(BREAK, ""), add_special_tokens=False).ids:
            if token in self.control and token != self.tokenizer.unk_token_id:
                # A unigram model holds control tokens among its ordinary pieces.
                tokens += [piece.id for letter in self.control[token].content for piece in twin.model.tokenize(letter)]
            else:
                tokens.append(real.get(token, token))
        return tokens

    @cached_property
    def twin(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens only by alias, and the real id of each alias."""
        twin = copy.deepcopy(self.backend)
        aliases = {
            index: AddedToken(ALIAS.format(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in self.control.items()
        }
        twin.add_special_tokens([token.content for token in self.control.values() if not token.special])
        twin.add_tokens(list(aliases.values()))
        twin.encode_special_tokens = True
        return twin, {twin.token_to_id(alias.content): index for index, alias in aliases.items()}
