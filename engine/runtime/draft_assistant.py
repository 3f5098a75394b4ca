"""Drafts with Gemma 4's assistant, which has no cache: it reads the model's own, and its last hidden state."""

from collections.abc import Sequence as Tokens

import torch
from torch import Tensor

from ..loading.weights import Weights
from .draft_sampler import DraftSampler
from .runner import Runner
from .sequence import Sequence
from .trail import Trail


class DraftAssistant:
    method = "assistant"

    def __init__(
        self, assistant: Weights, runner: Runner, asked: Sequence, trail: Trail, sampler: DraftSampler
    ) -> None:
        self._assistant, self._runner, self._asked = assistant, runner, asked
        self._trail, self._sampler = trail, sampler

    def backlog(self, answer: Tokens[int]) -> int | None:
        return None if self._trail.start_for(self._asked) is None else 0

    def catch_up(self, answer: Tokens[int]) -> None:
        """The model has done its reading."""

    def draft(self, answer: Tokens[int], count: int) -> list[int]:
        """As it was trained, every drafted token takes the position of the answer's last."""
        assistant, shared = self._assistant, self._keys_and_values()
        position = torch.tensor([[self._asked.position]], device=assistant.device)
        state = self._trail.since(self._asked.length - 1).states[None]

        def logits_after(token: int) -> Tensor:
            nonlocal state
            embedded = self._runner.decoder.embed(torch.tensor([[token]], device=assistant.device))
            joined = torch.cat([embedded, state], dim=2).to(assistant.dtype)
            output = assistant.model(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            state = output.last_hidden_state
            return output.logits[0]

        return self._sampler.draft(answer, count, logits_after)

    def _keys_and_values(self) -> dict[str, tuple[Tensor, ...]]:
        """Of the last layer of each kind. It sees all that a ring holds, so the order of the slots does not matter."""
        cache, shared = self._runner.state.cache, {}
        for kind, attention in {each.rope: each for each in self._runner.decoder.attentions}.items():
            filled = min(self._asked.length, cache.held(attention.window))
            shared[kind] = tuple(
                part[:1, :, :filled].to(self._assistant.dtype) for part in cache.layers[attention.cache]
            )
        return shared
