"""The progress bar, the text on the node and the cancel button, while a node runs."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any

from .comfy_internals import ProgressBar, PromptServer, watch_for_cancel

if TYPE_CHECKING:
    from ..engine.chat.answer import Answer

_REFRESH_SECONDS = 0.1


class Live:
    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._bar = ProgressBar(1, node_id=node_id)
        self._next_refresh = 0.0

    def due(self) -> bool:
        """Stop if the user has cancelled. Else say whether it is time to `show`: tokens come far too often."""
        watch_for_cancel()
        return monotonic() >= self._next_refresh

    def show(self, text: str, done: int, total: int, **extra: Any) -> None:
        """`extra` reaches the page as it is. A `label` stands above the text."""
        self._next_refresh = monotonic() + _REFRESH_SECONDS
        self._bar.update_absolute(done, max(total, 1))
        # Our own event, since the page's progress text turns parts of an answer into links and drops others.
        server = PromptServer.instance
        event = {"prompt_id": server.last_prompt_id, "node": self._node_id, "text": text, **extra}
        server.send_sync("fovea.text", event, server.client_id)


class LiveAnswers(Live):
    """Follows one answer at a time, so that a batch stays readable."""

    def __init__(self, node_id: str, count: int, max_tokens: int) -> None:
        super().__init__(node_id)
        self._max_tokens = max_tokens
        self._count, self._total = count, count * max_tokens
        self._done = 0
        self._followed: tuple[int, Answer] | None = None

    def watch(self, index: int, answer: Answer | None) -> None:
        due = self.due()
        if answer is None:
            return
        self._done += 1 + (self._max_tokens - len(answer.tokens) if answer.finish_reason else 0)
        if due:
            if self._followed is None or self._followed[1].finish_reason:
                self._followed = index, answer
            self._show_answer(*self._followed)

    def _show_answer(self, index: int, answer: Answer) -> None:
        text = answer.text
        reasoning = "" if text else answer.reasoning
        labels = [f"{index + 1} of {self._count}"] * (self._count > 1) + ["reasoning"] * bool(reasoning)
        self.show(text or reasoning, min(self._done, self._total), self._total, label=" · ".join(labels))
