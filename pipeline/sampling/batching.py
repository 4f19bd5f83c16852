"""Which responses are decoded together."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.distributed.world import World
from pipeline.engine.backbone import Backbone
from pipeline.engine.decoding.plain import generate
from pipeline.engine.decoding.shared import Row, SharedDecoder, Size, Slot
from pipeline.engine.paths import FastPath
from pipeline.sampling.sampler import Decoding
from pipeline.sampling.tokens import Draft, next_points, pick, write
from pipeline.tensors import to_device
from pipeline.tokenization.rows import Tokens

CPU_ROWS, GPU_ROWS = 64, 512  # past these, a larger batch is no faster
MOST_MEMBERS = 8  # responses on one copy of a prompt. Each also computes, and masks, its scores for the others' keys
REFILL = 0.25  # reading prompts takes a pass of its own, so it waits until it adds this share to the rows
UNREAD_STEPS = 8  # replayed before their tokens are read. A row that stops meanwhile decodes on, to no effect
PROMPT_BUDGETS = 16  # a pass without gradients holds one layer's activations, so it may be this many times as large


class Question(NamedTuple):
    prompt: Tokens
    drafts: Sequence[Draft]


def most_rows(device: torch.device) -> int:
    return CPU_ROWS if device.type == "cpu" else GPU_ROWS


def chunk_size(world: World, responses: int = 1) -> int:
    """Prompts to answer between two saves: enough that each process fills its batch, and refills it once."""
    return world.size * 2 * most_rows(world.device) // responses


def decode_shared(backbone: Backbone, questions: Sequence[Question], decoding: Decoding) -> None:
    """Keeps the batch full: as responses end, waiting prompts take their place."""
    longest, new_tokens = max(len(prompt) for prompt, _ in questions), decoding.max_new_tokens
    most = max(len(drafts) for _, drafts in questions)
    affordable = max(1, min(MOST_MEMBERS, (backbone.plan.cache_tokens - longest) // new_tokens))
    members = math.ceil(most / math.ceil(most / affordable))
    waiting = deque(
        Question(prompt, drafts[start : start + members])
        for prompt, drafts in sorted(questions, key=lambda question: -len(question.prompt))
        for start in range(0, len(drafts), members)
    )
    # A slot is held until its last member ends, so a full batch needs more slots than it started with.
    columns, rows = longest + members * new_tokens, most_rows(backbone.device)
    slots = max(1, min(len(waiting), rows, 2 * rows // members, backbone.plan.cache_tokens // columns))
    capacity = Size(min(rows, slots * members), slots, columns)
    decoder = SharedDecoder(backbone, partial(pick, decoding), capacity, members)

    going: dict[Draft, tuple[Slot, int]] = {}
    while waiting or going:
        fitting = list(that_fit(waiting, capacity.rows - len(going), capacity.slots - len(decoder.slots)))
        added = sum(len(drafts) for _, drafts in fitting)
        if added and (added >= REFILL * len(going) or len(fitting) == len(waiting)):
            going |= begin(decoder, [waiting.popleft() for _ in fitting])
        else:
            drafts, unread = list(going), UNREAD_STEPS if FastPath.REPLAY in backbone.paths else 1
            points = next_points(drafts, min(unread, *(draft.tokens_left for draft in drafts)))
            last = [Row(*place, draft.sample.tokens[-1]) for draft, place in going.items()]
            write(drafts, *decoder.advance(last, points, more_to_come=bool(waiting)))
        going = {draft: place for draft, place in going.items() if not draft.is_done}
        decoder.keep({slot for slot, _ in going.values()})


def that_fit(waiting: deque[Question], rows: int, slots: int) -> Iterator[Question]:
    for question in waiting:
        rows, slots = rows - len(question.drafts), slots - 1
        if rows < 0 or slots < 0:
            return
        yield question


def begin(decoder: SharedDecoder, questions: Sequence[Question]) -> dict[Draft, tuple[Slot, int]]:
    """Writes each draft's first token. Returns its slot, and which member it is there."""
    slots, logits = decoder.admit([prompt for prompt, _ in questions])
    places = {draft: (i, k) for i, question in enumerate(questions) for k, draft in enumerate(question.drafts)}
    drafts, device = list(places), logits.device
    logits = logits.index_select(0, to_device([index for index, _ in places.values()], device))
    tokens, logprobs = decoder.choose(logits, to_device(next_points(drafts, 1)[0], device))
    write(drafts, tokens[None], logprobs[None])
    return {draft: (slots[index], member) for draft, (index, member) in places.items()}


def decode_plain(backbone: Backbone, questions: Sequence[Question], decoding: Decoding) -> None:
    rows = sorted(((prompt, draft) for prompt, drafts in questions for draft in drafts), key=lambda row: -len(row[0]))
    start = 0
    for size in plain_batch_sizes(backbone, [len(prompt) for prompt, _ in rows], decoding.max_new_tokens):
        prompts, drafts = zip(*rows[start : start + size], strict=True)
        generate(backbone, prompts, decoding.max_new_tokens, decoding.stop_tokens, partial(choose, decoding, drafts))
        start += size


def choose(decoding: Decoding, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
    tokens, logprobs = pick(decoding, logits, to_device(next_points(drafts, 1)[0], logits.device))
    write(drafts, tokens[None], logprobs[None])
    ended = to_device([draft.is_done for draft in drafts], logits.device)
    return torch.where(ended, decoding.stop_tokens[0], tokens.to(logits.device))


def plain_batch_sizes(backbone: Backbone, lengths: Sequence[int], new_tokens: int) -> Iterator[int]:
    """For prompts from the longest down. A batch ends when it is full, or its padding costs as much as a new one."""
    may_pad = FastPath.PADDED_DECODING in backbone.paths or backbone.source.form != "decoder"
    most_padding = new_tokens * most_rows(backbone.device) // 4 if may_pad else 0
    plan, size, padding, longest = backbone.plan, 0, 0, lengths[0]
    for length in lengths:
        room = min(plan.cache_tokens // (longest + new_tokens), PROMPT_BUDGETS * plan.token_budget // longest)
        padding += longest - length
        if size and (size >= min(room, most_rows(backbone.device)) or padding > most_padding):
            yield size
            size, padding, longest = 0, 0, length
        size += 1
    yield size
