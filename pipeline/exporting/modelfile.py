"""A Modelfile, whose Go template gives Ollama the same text as the model's Jinja template.

The template is not translated. It is rendered on small conversations to find the text between any two messages, and
the result is kept only if it predicts longer ones.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.group import Message, Unusable
from pipeline.engine.files.side_files import bos_settings
from pipeline.tokenization.chat_template import ChatTemplate
from pipeline.tokenization.renderer import Chat

START, SYSTEM, USER, ASSISTANT = "start", "system", "user", "assistant"
EXCHANGES = [USER, ASSISTANT, USER, ASSISTANT, USER]
# Conversations in order of need. A template that cannot be matched on the first gets no Modelfile.
CONVERSATIONS = {
    "conversations": EXCHANGES,
    "a system message": [SYSTEM, *EXCHANGES],
    "a system message after the first turn": [USER, ASSISTANT, SYSTEM, *EXCHANGES],
}
PADDING = " \t\n "
# The method of `str` that a template applies to a message, by whether white space goes from its start and its end.
STRIPS = {(True, True): "strip", (True, False): "lstrip", (False, True): "rstrip"}
# Calling a template that does not exist is the only way to fail with a message.
REFUSAL = '{{ template "this model has no format for these roles in this order" . }}'

# Ollama 0.24 knows how a byte-level tokenizer splits text into words by a hash of its patterns. These begin the
# hashes of Llama 3, DeepSeek's two, Qwen2 and Qwen3.5. For others it may use a splitter that parts punctuation.
KNOWN_SPLITTERS = ("d98f9631", "03df5c58", "21cde974", "1ff7f410", "d30d75d9")
BY_GGUF = (
    "Ollama's own converter may split punctuation unlike this tokenizer, which can change an answer. For the exact "
    "tokens, convert the folder with llama.cpp and name that GGUF file in the Modelfile's FROM line."
)


def ollama_splits_alike(chat: Chat) -> bool:
    splitter = json.loads(chat.backend.to_str())["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    patterns = "".join(step["pattern"].get("Regex", "") for step in steps if step.get("type") == "Split")
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    return not is_byte_level or hashlib.sha256(patterns.encode()).hexdigest().startswith(KNOWN_SPLITTERS)


def go_string(text: str) -> str:
    """A constant that neither Go's templates nor the Modelfile's triple quotes can mistake for syntax."""

    def spelt(character: str) -> str:
        if character == "\n":
            return "\\n"
        return character if character.isprintable() and character not in '"\\' else f"\\U{ord(character):08x}"

    return '"' + "".join(map(spelt, text)) + '"'


def go_strip(name: str) -> str:
    """Go's templates have no function that strips white space, so this defines one that calls itself."""
    start = f'{{{{ else if eq (index . 0) 9 10 11 12 13 32 }}}}{{{{ template "{name}" (slice . 1) }}}}'
    end = f'{{{{ else if eq (index . (len (slice . 1))) 9 10 11 12 13 32 }}}}{{{{ template "{name}" '
    end += "(slice . 0 (len (slice . 1))) }}"
    cases = {"strip": start + end, "lstrip": start, "rstrip": end}[name]
    return f'{{{{- define "{name}" }}}}{{{{ if not . }}}}{cases}{{{{ else }}}}{{{{ . }}}}{{{{ end }}}}{{{{ end }}}}'


def conversation(roles: Sequence[str], padding: str = "") -> list[Message]:
    return [{"role": role, "content": f"{padding}Zq7n{at}Zq7{padding}"} for at, role in enumerate(roles)]


@dataclass(frozen=True)
class Format:
    joints: dict[tuple[str, str], str]  # the text between two messages, by their roles
    strips: dict[tuple[str, str], str]  # how the second of them loses white space, if it does
    cue: str  # from the last question to the start of the answer

    def render(self, messages: Sequence[Message]) -> str:
        text, previous = "", START
        for message in messages:
            role, content = message["role"], message["content"]
            strip = self.strips.get((previous, role))
            text += self.joints[previous, role] + (getattr(content, strip)() if strip else content)
            previous = role
        return text + self.cue

    def go_template(self) -> str:
        """Ollama drops the oldest messages of a long conversation, which may leave an answer with no question."""
        opening = self.joints[USER, ASSISTANT]
        started = opening if opening.startswith(self.cue) else self.cue  # before an answer that is to be continued
        lines = [go_strip(name) for name in sorted(set(self.strips.values()))]
        lines += ['{{- $previous := "start" }}', "{{- range $at, $_ := .Messages }}"]
        lines += ['{{- if or (ne .Role "assistant") (eq $previous "user") }}']
        lines += [f'{{{{- if and (eq .Role "assistant") (eq (len (slice $.Messages $at)) 1) }}}}{output(started)}']
        lines += [f"{{{{- else if {has_roles(*roles)} }}}}{output(joint)}" for roles, joint in self.joints.items()]
        lines += [f"{{{{- else }}}}{REFUSAL}", "{{- end }}"]
        for at, (roles, name) in enumerate(self.strips.items()):
            lines += [f'{{{{- {"else if" if at else "if"} {has_roles(*roles)} }}}}{{{{ template "{name}" .Content }}}}']
        lines += ["{{- else }}{{ .Content }}{{ end }}" if self.strips else "{{- .Content }}"]
        lines += ["{{- $previous = .Role }}", "{{- end }}", "{{- end }}"]
        return "\n".join([*lines, f'{{{{- if ne $previous "assistant" }}}}{output(self.cue)}{{{{ end }}}}'])


def has_roles(previous: str, role: str) -> str:
    return f'and (eq $previous "{previous}") (eq .Role "{role}")'


def output(text: str) -> str:
    return f"{{{{ {go_string(text)} }}}}"


class Prober:
    def __init__(self, chat: Chat) -> None:
        self.template = ChatTemplate(chat.tokenizer, chat.template)
        self.bos = chat.tokenizer.bos_token if bos_settings(chat).get("add_bos_token") else ""

    def render(self, messages: Sequence[Message]) -> str:
        """Without a BOS that Ollama adds itself. Empty if the template refuses the messages."""
        try:
            return self.template.apply(messages, generation=True).removeprefix(self.bos)
        except Unusable:
            return ""

    def extended(self, known: Format | None, roles: list[str]) -> Format | None:
        """A format for this conversation too, unless the text between two messages depends on more than their roles."""
        between = re.split(r"Zq7n\d+Zq7", self.render(conversation(roles)))
        if len(between) != len(roles) + 1:
            return None
        pairs = list(zip([START, *roles], roles, strict=False))
        joints, strips = dict(zip(pairs, between, strict=False)), {}
        padded = self.render(messages := conversation(roles, PADDING))
        for pair, bare in zip(pairs, conversation(roles), strict=True):
            if name := STRIPS.get((PADDING + bare["content"] not in padded, bare["content"] + PADDING not in padded)):
                strips[pair] = name
        if known:
            joints, strips = joints | known.joints, strips | known.strips
        found = Format(joints, strips, known.cue if known else between[-1])
        starts = [messages[: at + 1] for at, role in enumerate(roles) if role == USER]
        return found if all(found.render(start) == self.render(start) for start in starts) else None


def modelfile(chat: Chat) -> tuple[str | None, list[str]]:
    """Its text, if the template can be expressed, and sentences on what it cannot do."""
    prober, found, notes = Prober(chat), None, []
    for feature, roles in CONVERSATIONS.items():
        if wider := prober.extended(found, roles):
            found = wider
        elif found is None:
            return None, ["There is no Modelfile, since Ollama's templates cannot express this chat template."]
        else:
            notes.append(f"Ollama will refuse {feature}, which the Modelfile cannot express for this chat template.")
    assert found
    if "strftime_now" in chat.template and any(re.search(r"\b20\d\d\b", joint) for joint in found.joints.values()):
        notes.append("The chat template writes today's date. In Ollama that is always the day of the export.")
    if not ollama_splits_alike(chat):
        notes.append(BY_GGUF)
    stops = [chat.backend.id_to_token(token) for token in chat.stop_tokens if token in chat.control]
    lines = [
        "FROM .",
        f'TEMPLATE """{found.go_template()}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        "# Ollama's default of 1.1 would change even the likeliest answer.",
        "PARAMETER repeat_penalty 1",
    ]
    return "\n".join(lines) + "\n", notes
