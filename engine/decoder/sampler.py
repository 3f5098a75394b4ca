"""Draws each row's next token on the device, and lets the host fetch it without stopping the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from ...kernels.dispatch import Kernels
from ...kernels.reference import sample as reference
from ...kernels.reference.lookahead_attention import SPARE_SLOTS
from ...kernels.transfer import upload


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy."""

    temperature: float = 1.0
    top_k: int = 1  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0  # taken off the logit of each token that the answer already has

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty)

    def uniform(self, position: int) -> float:
        """A number in [0, 1) that depends on nothing but the seed and the token's place in its answer."""
        return int.from_bytes(blake2b(f"{self.seed} {position}".encode(), digest_size=3).digest(), "little") / 2**24


class Sampler:
    def __init__(self, kernels: Kernels, rows: int, vocabulary: int) -> None:
        self._kernels, self._vocabulary = kernels, vocabulary
        device = kernels.device
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None

        def pair(columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
            host = torch.zeros(rows, columns, dtype=dtype, pin_memory=device.type == "cuda")
            return host, torch.zeros_like(host, device=device)

        self._host_settings, self._settings = pair(reference.COLUMNS, torch.float32)
        self._host_allowed, self._allowed = pair(-(-vocabulary // 32), torch.int32)
        self._host_picked, self._picked = pair(2, torch.int64)
        self._seen = torch.zeros(rows, vocabulary, dtype=torch.uint8, device=device)
        self._scratch = reference.scratch_for(rows, vocabulary, device)
        self._samplings = [Sampling()] * rows
        self._is_drawing = False
        self._accepted_place: int | None = None  # the row of `_ahead` that holds what row 0 has seen by now
        self._masks: list[np.ndarray | None] = [None] * rows  # those in `_allowed`: a row's seldom changes
        for row in range(rows):
            self.configure(row, Sampling())

    def configure(self, row: int, sampling: Sampling, prompt: Tensor | None = None, answer: Sequence[int] = ()) -> None:
        self._catch_up()
        self._samplings[row] = sampling
        top_k = min(sampling.top_k or self._vocabulary, self._vocabulary)
        values = sampling.temperature, top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty
        self._host_settings.numpy()[row] = *values, 0, 0, sampling.presence_penalty
        if sampling.has_penalty:
            self._seen[row].zero_()
        if prompt is not None and sampling.repetition_penalty != 1:
            tokens = upload(prompt[prompt < self._vocabulary], self._seen.device)
            self._seen[row].index_fill_(0, tokens, reference.IN_PROMPT)
        if answer:
            self._seen[row].index_fill_(0, upload(torch.tensor(answer), self._seen.device), reference.IN_ANSWER)

    def move(self, source: int, target: int) -> None:
        """Let an answer go on in another row."""
        self._catch_up()
        self._samplings[target] = self._samplings[source]
        self._host_settings[target] = self._host_settings[source]
        self._seen[target] = self._seen[source]
        self.configure(source, Sampling())

    def draw(self, logits: Tensor, rows: Mapping[int, tuple[int, np.ndarray | None]]) -> Tensor:
        """Start drawing a token for each row, given its position and the bits of its allowed tokens."""
        self._catch_up()
        count, settings, changed = len(logits), self._host_settings.numpy(), []
        for row, (position, allowed) in rows.items():
            settings[row, reference.UNIFORM] = self._samplings[row].uniform(position)
            settings[row, reference.MASKED] = allowed is not None
            if allowed is not None and allowed is not self._masks[row]:
                self._host_allowed.numpy()[row] = self._masks[row] = allowed
                changed.append(row)
        self._settings.copy_(self._host_settings, non_blocking=True)
        if changed:
            span = slice(min(changed), max(changed) + 1)
            self._allowed[span].copy_(self._host_allowed[span], non_blocking=True)

        widest = int(settings[:count, reference.TOP_K].max())
        given = logits, self._settings[:count], self._allowed[:count], self._seen[:count]
        if widest <= reference.MOST_CANDIDATES:
            candidates = min(reference.MOST_CANDIDATES, self._vocabulary)
            self._kernels(reference.sample, *given, candidates, self._scratch[:count], self._picked[:count])
        else:
            reference.sample(*given, widest, self._scratch[:count], self._picked[:count])
        self._host_picked.copy_(self._picked, non_blocking=self._arrived is not None)
        if self._arrived:
            self._arrived.record()
            self._is_drawing = True
        return self._picked[:count, 0]

    @cached_property
    def _ahead(self) -> "Sampler":
        return Sampler(self._kernels, SPARE_SLOTS, self._vocabulary)

    def draw_ahead(self, logits: Tensor, position: int, allowed: np.ndarray | None, draft: Sequence[int]) -> bool:
        """Draw row 0's next tokens at once, as if the draft were right and the mask stayed. False on a NaN."""
        self._catch_up()
        ahead, sampling = self._ahead, self._samplings[0]
        ahead._samplings, self._assumed = [sampling] * SPARE_SLOTS, (logits, position, allowed)
        ahead._host_settings.numpy()[:] = self._host_settings.numpy()[0]
        if sampling.has_penalty:
            ahead._seen[:] = self._seen[0]
            for place, token in enumerate(draft, 1):
                ahead._seen[place:, token].fill_(reference.IN_ANSWER)
        ahead.draw(logits, {place: (position + place, allowed) for place in range(len(logits))})
        self._foreseen = ahead._picked[:, :1].unbind()
        return None not in ahead.fetch()[: len(logits)]

    def draw_at(self, place: int, allowed: np.ndarray | None, anew: bool) -> Tensor:
        """As `draw`, once the draft has been right up to that place. Under the same mask it is drawn already."""
        ahead, (logits, position, assumed) = self._ahead, self._assumed
        same = allowed is assumed or (allowed is not None and assumed is not None and (allowed == assumed).all())
        if anew or not same:
            return self.draw(logits[place : place + 1], {0: (position + place, allowed)})
        self._host_picked.numpy()[0] = ahead._host_picked.numpy()[place]
        self._accepted_place = place if self._samplings[0].has_penalty else None
        return self._foreseen[place]

    def _catch_up(self) -> None:
        """Left until it is needed, since after a check the GPU waits for the host."""
        if self._accepted_place is not None:
            self._seen[0], self._accepted_place = self._ahead._seen[self._accepted_place], None

    def fetch(self) -> list[int | None]:
        """Wait for the last draw alone, not for work queued after it. None marks logits that were not finite."""
        if self._arrived and self._is_drawing:
            self._arrived.synchronize()
            self._is_drawing = False
        return [None if broken else token for token, broken in self._host_picked.tolist()]
