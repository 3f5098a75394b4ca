"""Writes a conversation in the model's own markup."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from ...errors import FoveaError
from ..families.family import Family
from ..families.qwen2 import VISION_MARKS
from .prompt_media import Part, text_part

Message = tuple[str, list[Part]]  # a role, and what it says

_PROBE = "Qz7"
_FAULTS = TemplateError, TypeError


class Template:
    def __init__(self, processor: Any, tokenizer: Any, family: Family) -> None:
        self._tokenizer = tokenizer
        source = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.source: str | None = source.get("default") if isinstance(source, dict) else source
        self._takes_parts = self._find_content_form(prefers_parts=processor is not tokenizer)
        self._own_mark, self._marks = self._find_media_marks(processor)
        self._image_mark = "" if family.places_images else str(getattr(processor, "image_token", ""))
        self._lacks_template = self.source is None and family.tuned_to_chat
        self._system_form = self._find_system_form() if self.source else None

    def render(self, system: str, messages: Sequence[Message], **switches: bool) -> str:
        text = self.render_as_is(system, messages, **switches)
        return self._with_one_mark(text, messages) if self._own_mark else text

    def greeting(self, **switches: bool) -> str:
        """A prompt to learn the template's habits from."""
        return self.render_as_is("", [("user", [text_part("Hello")])], **switches)

    def render_as_is(self, system: str, messages: Sequence[Message], **switches: bool) -> str:
        """As the template writes it, whether or not the messages have the images that it expects."""
        if self.source is None:
            return self._render_plain(system, messages)
        turns = [{"role": role, "content": self._content(parts)} for role, parts in messages]
        if system and self._system_form:
            turns.insert(0, {"role": "system", "content": system if self._system_form is str else [text_part(system)]})
        elif system:
            turns[0]["content"] = self._content([text_part(f"{system}\n\n"), *messages[0][1]])
        try:
            return self._apply(turns, **switches)
        except _FAULTS as error:
            raise FoveaError(
                f"The model's chat template refuses this conversation: {error}. "
                "If it refuses every one, copy chat_template.jinja from the original model's folder."
            ) from error

    @property
    def answers_after_space(self) -> bool:
        """As in "Assistant: A cat"."""
        return self._probe(user=self._content([text_part(_PROBE)])).endswith(":")

    def notes(self, system: str, has_media: bool) -> list[str]:
        if self._lacks_template:
            return [
                "The model's folder has no chat template, so the question was asked as bare text. "
                "Unless this is a base model, copy the template from the original."
            ]
        notes = []
        if has_media and self._marks:
            notes.append(
                "The model's chat template is for text alone, so Fovea placed the images in it. "
                "If answers are poor, copy chat_template.jinja from the original model's folder."
            )
        if system and not self._system_form:
            notes.append("This model has no system role, so the system prompt stands before the first question.")
        return notes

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
        parts = [text_part(self._marks[part["type"]]) if part["type"] in self._marks else part for part in parts]
        return parts if self._takes_parts else "".join(part.get("text", "") for part in parts)

    def _with_one_mark(self, text: str, messages: Sequence[Message]) -> str:
        """JoyCaption's template writes an image mark into each question, whether or not that has an image."""
        if (count := sum(part["type"] == "image" for _, parts in messages for part in parts)) != 1:
            raise FoveaError(
                f"This model's chat template takes one image, and it was given {count}. "
                "Ask about each image on its own, with no video and no references."
            )
        before, mark, after = text.partition(self._own_mark)
        return before + mark + after.replace(mark, "")

    def _apply(self, turns: list[dict[str, Any]], **switches: bool) -> str:
        options = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(turns, **options, **switches))

    def _find_system_form(self) -> type | None:
        """Templates differ: one wants a string, one a list, and one drops the system message without a word."""
        hello = self._content([text_part("Hello")])
        forms = [text_part(_PROBE)], _PROBE
        return next((type(content) for content in forms if self._probe(system=content, user=hello)), None)

    def _find_content_form(self, prefers_parts: bool) -> bool:
        works = {True: self._probe(user=[text_part(_PROBE)]), False: self._probe(user=_PROBE)}
        return prefers_parts if works[prefers_parts] or not works[not prefers_parts] else not prefers_parts

    def _find_media_marks(self, processor: Any) -> tuple[str, dict[str, str]]:
        """For a template that reads no image parts: the mark that it writes unasked, or else those to write for it."""
        tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio")}
        plain = self._probe(user=[text_part(_PROBE)] if self._takes_parts else _PROBE)
        if processor is self._tokenizer or not (plain and tokens["image"]):
            return "", {}
        if self._takes_parts and self._probe(user=[{"type": "image"}, text_part(_PROBE)]) not in ("", plain):
            return "", {}
        if str(tokens["image"]) in plain:
            return str(tokens["image"]), {}
        start, end = VISION_MARKS if VISION_MARKS[0] in self._tokenizer.added_tokens_encoder else ("", "")
        return "", {kind: f"{start}{token}{end}" for kind, token in tokens.items() if token}

    def _probe(self, **contents: str | list[Part]) -> str:
        """The rendered messages, by role, or "" if the template fails on them, drops the probe or prints a list."""
        try:
            text = self.source and self._apply([{"role": role, "content": each} for role, each in contents.items()])
        except _FAULTS:
            return ""
        return text if text and _PROBE in text and f"'{_PROBE}'" not in text else ""
