"""Writes a conversation in the model's own markup."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from ...errors import FoveaError
from ..families.family import Family
from .prompt_media import Part, text_part

Message = tuple[str, list[Part]]  # a role, and what it says

_PROBE = "Qz7"


class Template:
    def __init__(self, processor: Any, tokenizer: Any, family: Family) -> None:
        self._tokenizer = tokenizer
        source = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.source: str | None = source.get("default") if isinstance(source, dict) else source
        self._takes_parts = processor is not tokenizer
        self._image_mark = "" if family.places_images else str(getattr(processor, "image_token", ""))
        self._lacks_template = self.source is None and family.tuned_to_chat
        self._system_form = self._find_system_form() if self.source else None

    def render(self, system: str, messages: Sequence[Message], **switches: bool) -> str:
        if self.source is None:
            return self._render_plain(system, messages)
        turns = [{"role": role, "content": self._content(parts)} for role, parts in messages]
        if system and self._system_form:
            turns.insert(0, {"role": "system", "content": system if self._system_form is str else [text_part(system)]})
        elif system:
            turns[0]["content"] = self._content([text_part(f"{system}\n\n"), *messages[0][1]])
        try:
            return self._apply(turns, **switches)
        except (TemplateError, TypeError) as error:
            raise FoveaError(f"The model's chat template refuses this conversation: {error}") from error

    def notes(self, system: str) -> list[str]:
        if self._lacks_template:
            return [
                "The model's folder has no chat template, so the question was asked as bare text. "
                "Unless this is a base model, copy the template from the original."
            ]
        if system and not self._system_form:
            return ["This model has no system role, so the system prompt stands before the first question."]
        return []

    def _render_plain(self, system: str, messages: Sequence[Message]) -> str:
        """For a model that was not tuned to chat, such as PaliGemma: the images, then the text."""
        (_, parts), *later = messages
        if later:
            raise FoveaError("This model has no chat template, so it cannot follow a conversation. Remove history.")
        kinds = [part["type"] for part in parts]
        if {"video", "audio"} & set(kinds):
            raise FoveaError("This model has no chat template, so it takes only images. Use its instruct release.")
        texts = [system, *(part.get("text", "") for part in parts)]
        return self._image_mark * kinds.count("image") + "\n".join(filter(None, texts))

    def _content(self, parts: list[Part]) -> str | list[Part]:
        return parts if self._takes_parts else "".join(part["text"] for part in parts)

    def _apply(self, turns: list[dict[str, Any]], **switches: bool) -> str:
        options = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(turns, **options, **switches))

    def _find_system_form(self) -> type | None:
        """Templates differ: one wants a string, one a list, and one drops the system message without a word."""
        question = {"role": "user", "content": self._content([text_part("Hello")])}
        for content in ([text_part(_PROBE)], _PROBE):
            try:
                text = self._apply([{"role": "system", "content": content}, question])
            except (TemplateError, TypeError):
                continue
            if _PROBE in text and f"'{_PROBE}'" not in text:
                return type(content)
        return None
