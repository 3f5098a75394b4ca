"""How a model reasons before it answers: its markup, and the switch."""

from typing import Any

from ...errors import FoveaError
from ..families.family import Family
from .prompt_media import text_part
from .template import Template


class Thinking:
    """The tokenizer tells the markup. Only the template tells a Thinking release from an Instruct one."""

    def __init__(self, tokenizer: Any, template: Template, family: Family) -> None:
        added = tokenizer.added_tokens_encoder
        self.markup = next((each for each in family.reasoning if each.start in added and each.end in added), None)
        self.start: int | None = None
        self.end: int | None = None
        self.before_end: list[int] = []
        self.after_end: list[int] = []
        self.possible = self._has_switch = self._by_default = False
        if self.markup is None:
            return
        self.start, self.end = added[self.markup.start], added[self.markup.end]
        self.before_end = tokenizer.encode(self.markup.before_end, add_special_tokens=False)
        self.after_end = tokenizer.encode(self.markup.after_end, add_special_tokens=False)
        question = [("user", [text_part("Hello")])]
        unset = template.render("", question)
        on, off = (template.render("", question, enable_thinking=switch) for switch in (True, False))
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

    def notes(self, thinks: bool) -> list[str]:
        if self._by_default and not self._has_switch and not thinks:
            return ["This model is trained to think, and was made to skip it. Its Instruct release answers better so."]
        return []

    def _is_open(self, text: str) -> bool:
        return self.markup is not None and text.rstrip().endswith((self.markup.start + self.markup.label).rstrip())
