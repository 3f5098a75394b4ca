"""How a model reasons before it answers: its markup, and the switch."""

from typing import Any

from ...errors import FoveaError
from ..families.family import THINK_TAGS, Family
from .template import Template


class Thinking:
    """The tokenizer tells the markup. Only the template tells a Thinking release from an Instruct one."""

    def __init__(self, tokenizer: Any, template: Template, family: Family) -> None:
        added = tokenizer.added_tokens_encoder
        self.markup = next((each for each in family.reasoning if each.start in added and each.end in added), None)
        # A fine-tune may spell its marks out, in a tokenizer that has no tokens for them.
        self.written = written = self.markup or THINK_TAGS
        self.start: int | None = added.get(written.start)
        self.after_end: list[int] = tokenizer.encode(written.after_end, add_special_tokens=False)
        self.closing = tokenizer.encode(written.before_end + written.end, add_special_tokens=False) + self.after_end
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._never_text = special & {written.start, written.end}
        self.possible = self._has_switch = self._by_default = False
        if self.markup is None:
            return
        unset = template.greeting()
        on, off = (template.greeting(enable_thinking=switch) for switch in (True, False))
        self._has_switch = on != off
        self._by_default = self._is_open(unset) or (self._has_switch and unset == on)
        self.possible = self._has_switch or self._by_default

    def wanted(self, choice: str) -> bool:
        if choice == "on" and not self.possible:
            raise FoveaError(
                "This model does not think. Set thinking to auto, or load a Thinking release, Qwen3.5 or Gemma 4."
            )
        return self._by_default if choice == "auto" else choice == "on"

    def switches(self, thinks: bool) -> dict[str, bool]:
        return {"enable_thinking": thinks} if self._has_switch else {}

    def ending(self, text: str, thinks: bool) -> str:
        """What to add to a rendered prompt, so that the answer begins inside the reasoning or after it."""
        if self.markup is None or self._is_open(text) == thinks:
            return ""
        if thinks:
            return self.markup.start + self.markup.label
        return self.markup.before_end + self.markup.end + self.markup.after_end

    def split(self, text: str, began_thinking: bool, ended: bool) -> tuple[str, str]:
        """The reasoning and the answer in what a model wrote. It may open its reasoning itself, or only close it."""
        marks, text = self.written, text.lstrip()
        opens = text.startswith(marks.start)
        if opens:
            text = f"{text.removeprefix(marks.start)}\n".removeprefix(marks.label)
        reasoning, closes, answer = text.partition(marks.end)
        if not (began_thinking or opens):
            if not closes or marks.start in reasoning:  # it speaks of the marks
                reasoning, answer = "", text
            elif ended and not answer.strip():  # a stray mark after the answer
                reasoning, answer = "", reasoning
        for mark in self._never_text:
            answer = answer.replace(mark, "")
        return reasoning.strip(), answer.strip()

    def notes(self, thinks: bool) -> list[str]:
        if self._by_default and not self._has_switch and not thinks:
            return ["This model is trained to think, and was made to skip it. Its Instruct release answers better so."]
        return []

    def _is_open(self, text: str) -> bool:
        return self.markup is not None and text.rstrip().endswith((self.markup.start + self.markup.label).rstrip())
