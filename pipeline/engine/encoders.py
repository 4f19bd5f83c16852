"""Backbones with an encoder. Their rows are flat token lists like any others."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from pipeline.engine.attention import layouts
from pipeline.engine.backbone import Backbone
from pipeline.engine.paths import STOCK
from pipeline.tensors import to_device
from pipeline.tokenization.rows import TokenRow, Tokens


class Encoder(Backbone):
    """Only a reward model: it reads a whole conversation, whose state is the mean over its tokens."""

    own_layout = "plain, with the mean over each conversation's tokens"

    def hidden(self, rows: Sequence[TokenRow]) -> Tensor:
        inputs, wanted = layouts.lay_out(rows, STOCK, self.device)
        mask = inputs["attention_mask"][..., None]
        means: Tensor = (self.body(**inputs)[0].float() * mask).sum(1) / mask.sum(1)
        return means.index_select(0, wanted // mask.shape[1])


class EncoderDecoder(Backbone):
    """The encoder reads a row up to its first end-of-sequence token, in whose place the decoder then starts."""

    own_layout = "each prompt encoded once"

    @cached_property
    def end(self) -> int:
        return self.source.chat().end_of_turn

    def encoded(self, prompts: Sequence[Tokens]) -> dict[str, Any]:
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        inputs = layouts.padded([list(prompt) for prompt in places], self.device)
        index = to_device([places[tuple(prompt)] for prompt in prompts], self.device)
        states = self.model.get_encoder()(**inputs)[0].index_select(0, index)
        return {"encoder_outputs": BaseModelOutput(states), "attention_mask": inputs["attention_mask"][index]}

    def lay_out(self, rows: Sequence[TokenRow]) -> tuple[dict[str, Any], Tensor]:
        ends = [row.tokens.index(self.end) for row in rows]
        opening = self.source.decoder_opening
        decoded = [
            TokenRow([*opening, *row.tokens[end + 1 :]], [at - end + len(opening) - 1 for at in row.at])
            for row, end in zip(rows, ends, strict=True)
        ]
        inputs, wanted = layouts.lay_out(decoded, STOCK, self.device)
        prompts = [row.tokens[: end + 1] for row, end in zip(rows, ends, strict=True)]
        return self.encoded(prompts) | {"decoder_input_ids": inputs["input_ids"]}, wanted

    def hidden(self, rows: Sequence[TokenRow]) -> Tensor:
        inputs, wanted = self.lay_out(rows)
        states: Tensor = self.model.get_decoder()(
            input_ids=inputs["decoder_input_ids"],
            encoder_hidden_states=inputs["encoder_outputs"][0],
            encoder_attention_mask=inputs["attention_mask"],
            use_cache=False,
        )[0]
        return states.flatten(0, 1).index_select(0, wanted)

    def prompted(self, prompts: Sequence[Tokens]) -> dict[str, Any]:
        starts = to_device([self.source.decoder_opening] * len(prompts), self.device)
        return self.encoded(prompts) | {"decoder_input_ids": starts}

    def probe_row(self, tokens: Tokens) -> TokenRow:
        tokens = [token + (token == self.end) for token in tokens]
        return TokenRow([*tokens[:3], self.end, *tokens[4:]], range(4, len(tokens)))


BACKBONES = {"decoder": Backbone, "encoder": Encoder, "encoder-decoder": EncoderDecoder}
