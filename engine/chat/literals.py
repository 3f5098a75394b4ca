"""Keeps the model's control tokens, when a user types them, from acting as control tokens.

Each one crosses the template and the processor as a token that neither of them uses, and is spelt out afterwards.
"""

import re
from typing import Any

import torch
from torch import Tensor

from ...errors import FoveaError

# Qwen does not mark these as special, yet its templates and its training give them a meaning.
_UNMARKED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class Literals:
    def __init__(self, tokenizer: Any, markup: str) -> None:
        """`markup` holds every token that the template or the processor may write."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special or token.content in _UNMARKED]
        self._pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        spare = [token for token in (tokenizer.pad_token, tokenizer.unk_token, *controls) if token in controls]
        self._stand_in = next((token for token in spare if token not in markup), None)

    def hide(self, text: str, hidden: list[str]) -> str:
        """The text with stand-ins. What they stand for is added to `hidden`."""
        found = self._pattern.findall(text)
        if not found:
            return text
        if self._stand_in is None:
            raise FoveaError(f"This model cannot read {found[0]} as text. Remove it from the prompt.")
        hidden += found
        return self._pattern.sub(lambda _: str(self._stand_in), text)

    def next_control(self, text: str, start: int) -> re.Match[str] | None:
        return self._pattern.search(text, start)

    def spell_out(self, inputs: dict[str, Tensor], hidden: list[str]) -> dict[str, Tensor]:
        if not hidden:
            return inputs
        ids = inputs["input_ids"]
        places = ids[0] == self._tokenizer.convert_tokens_to_ids(self._stand_in)
        if int(places.sum()) != len(hidden):
            raise FoveaError(f"This model cannot read {hidden[0]} as text. Remove it from the prompt.")
        spelling = {token: self._spelling(token) for token in set(hidden)}
        repeats = torch.ones_like(ids[0])
        repeats[places] = torch.tensor([len(spelling[token]) for token in hidden])
        per_token = [name for name in inputs if name in ("input_ids", "attention_mask") or name.endswith("type_ids")]
        inputs = inputs | {name: inputs[name].repeat_interleave(repeats, dim=1) for name in per_token}
        pieces = torch.tensor([piece for token in hidden for piece in spelling[token]])
        inputs["input_ids"][0, places.repeat_interleave(repeats)] = pieces
        return inputs

    def encode(self, text: str) -> list[int]:
        """The tokens of text that goes through no template."""
        if not text:
            return []
        first, *rest = self._tokenizer(self._pattern.split(text), add_special_tokens=False)["input_ids"]
        for control, plain in zip(self._pattern.findall(text), rest, strict=True):
            first += self._spelling(control) + plain
        return list(first)

    def _spelling(self, token: str) -> list[int]:
        halves = self._tokenizer([token[:1], token[1:]], add_special_tokens=False)["input_ids"]
        return [piece for half in halves for piece in half]
