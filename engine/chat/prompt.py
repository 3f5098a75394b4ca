"""From a Request to the model's inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ...errors import FoveaError
from ..families.registry import family_of
from ..limits import MAX_PROMPT_TOKENS, typed, validate
from ..loading.weights import tokenizer_of
from ..media.budget import MEGAPIXEL, Budget, Size
from ..media.pixels import Pixels
from ..request import Clip, Request
from .answer import Answer
from .grammar import Grammars
from .literals import Literals
from .prompt_media import Media, Part, Scaling, text_part
from .schema import schema_text
from .system_prompts import SystemPrompts
from .template import Message, Template
from .thinking import Thinking
from .vocabulary import Vocabulary
from .wording import Wording, Wordings

# Some releases leave their end of turn out of their generation config, or ship none.
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>")


@dataclass
class Prompt:
    request: Request
    inputs: dict[str, Tensor]  # the processor's: on the CPU, a batch of one, unpadded
    tokens: int
    max_tokens: int  # the request's, or what is left of the context
    frames: int
    seen_sizes: tuple[Size, ...]
    images: list[Pixels]
    thinks: bool  # the prompt ends inside the reasoning
    schema: str
    wording: Wording
    notes: list[str]
    video_scaling: Scaling | None  # what is left to do, where a compact prompt holds its video as bytes
    system_tokens: int  # about where a long system prompt ends, or 0


class Prompter:
    """Serves one model, from any number of threads."""

    def __init__(self, processor: Any, config: Any, generation_config: Any) -> None:
        self._processor = processor
        self._tokenizer = tokenizer = tokenizer_of(processor)
        self._family = family_of(config)
        self._sees = hasattr(processor, "image_processor")
        self._hears = getattr(config, "audio_config", None) is not None and hasattr(processor, "audio_ms_per_token")
        decoder = config.get_text_config(decoder=True)
        self._context = getattr(decoder, "max_position_embeddings", None) or MAX_PROMPT_TOKENS
        tokenizer("")  # drops any padding or truncation that was saved with it, which threads must not do at once
        self._template = Template(processor, tokenizer, self._family)
        self._thinking = Thinking(tokenizer, self._template, self._family)
        self._literals = Literals(tokenizer, f"{self._template.source} {tokenizer.bos_token} {tokenizer.eos_token}")
        self.stops = _stop_tokens(tokenizer, generation_config, decoder.vocab_size)
        self._generation_config = generation_config
        self._vocabulary = Vocabulary(tokenizer, decoder.vocab_size, self.stops, self._thinking, generation_config)
        self._wordings = Wordings(self._vocabulary, self._literals, self._template.answers_after_space)
        self._system_prompts = SystemPrompts(tokenizer, self._literals)
        self._grammars = Grammars(self._vocabulary)

    def build(self, request: Request, compact: bool = False) -> Prompt:
        """The inputs of a compact prompt lack its images, which the fast decoder prepares on the device."""
        self._check(request)
        thinks = self._thinking.wanted(request.thinking)
        schema = schema_text(request.json_schema)
        wording = self._wordings.of(request, is_json=bool(schema))
        if schema and not self._grammars.start(schema).admits(wording.opening):  # refused before any image is read
            raise FoveaError(f"No answer under json_schema can begin with {request.start_with!r}. Empty start_with.")
        budget = self._budget(request)
        media = Media(budget, self._check_room, compact, self._tokens_beside_video(request, thinks))
        hidden: list[str] = []
        hide = partial(self._literals.hide, hidden=hidden)
        system = hide(typed(request.system_prompt))
        messages = _messages(request, partial(self._question, media=media, hidden=hidden), hide)
        text = self._template.render(system, messages, **self._thinking.switches(thinks))
        text += self._thinking.ending(text, thinks)
        inputs = self._literals.spell_out(self._process(text, system, media), hidden)
        tokens = inputs["input_ids"].shape[1]
        self._check_room(tokens)
        notes = [
            *self._template.notes(system, bool(media.frames)),
            *self._thinking.notes(thinks),
            *(budget.notes() if media.frames else ()),
            *media.notes,
        ]
        max_tokens = min(request.max_tokens, self._context - tokens)
        if max_tokens < request.max_tokens:
            notes.append(f"max_tokens was lowered to {max_tokens}, all that the prompt leaves of the model's context.")
        return Prompt(
            request=request,
            inputs=inputs,
            tokens=tokens,
            max_tokens=max_tokens,
            frames=media.frames,
            seen_sizes=tuple(media.seen_sizes),
            images=media.images,
            thinks=thinks,
            schema=schema,
            wording=wording,
            notes=notes,
            video_scaling=media.video_scaling,
            system_tokens=self._system_prompts.end(text, system),
        )

    def estimate_tokens(self, request: Request) -> int:
        """Roughly, and on the high side, without reading any file."""
        self._check(request)
        budget, large = self._budget(request), (16384, 16384)
        texts = [request.system_prompt, *(turn.answer for turn in request.history)]
        tokens = 0
        for question in _questions(request):
            texts += [question.prompt, question.instructions, str(question.json_schema)]
            tokens += 32
            sizes = getattr(question.images, "sizes", None)  # of images that are made only when they are read
            for size in sizes or (each.size if isinstance(each, Image) else large for each in question.images):
                tokens += 8 + budget.tokens(budget.seen(size if min(size) else large, budget.pixels))
            if (video := question.video) is not None:
                frames = min(question.max_frames, len(video.frames) if isinstance(video, Clip) else math.inf)
                tokens += 12 * int(frames) + budget.clip_tokens(budget.seen(large, budget.frame_pixels), int(frames))
            if question.audio is not None:
                tokens += self._processor.audio_seq_length
        return min(tokens + sum(len(text.encode(errors="replace")) for text in texts) // 3, self._context)

    def answer(self, prompt: Prompt) -> Answer:
        grammar = self._grammars.start(prompt.schema) if prompt.schema else None
        stops_loops = getattr(self._generation_config, "stop_loops", True)
        return Answer(
            self._vocabulary, prompt.request, prompt.max_tokens, prompt.thinks, grammar, prompt.wording, stops_loops
        )

    def _check(self, request: Request) -> None:
        validate(request)
        for question in _questions(request):
            if not self._sees and (question.images or question.video is not None):
                raise FoveaError(
                    "This model reads only text. Remove the images or video, or load a vision model. "
                    "A GGUF model sees only with a whole mmproj file beside it."
                )
            if not self._hears and question.audio is not None:
                raise FoveaError("This model cannot hear. Remove the audio, or load Gemma 4 E2B, E4B or 12B.")
        if self._family.needs_image and (not request.images or request.video is not None):
            raise FoveaError("This model answers only about images. Give it an image and no video.")

    def _tokens_beside_video(self, request: Request, thinks: bool) -> int:
        """Of the conversation without its media, counted early only where that may spare the decoding of a video."""
        if all(question.video is None for question in _questions(request)):
            return 0
        messages = _messages(request, lambda question: [text_part(_words_of(question))], str)
        text = self._template.render_as_is(typed(request.system_prompt), messages, **self._thinking.switches(thinks))
        return len(self._tokenizer.encode(text + self._thinking.ending(text, thinks), add_special_tokens=False))

    def _check_room(self, tokens: int) -> None:
        if tokens >= (room := min(self._context, MAX_PROMPT_TOKENS)):
            raise FoveaError(
                f"The prompt needs {tokens:,} tokens or more, and the context holds {room:,}. "
                "Lower max_megapixels or max_frames, give fewer images, or shorten the text or the history."
            )

    def _budget(self, request: Request) -> Budget:
        if not self._sees:
            return Budget(self._processor, 0)
        kind = self._family.budget
        fits = not kind.needs or hasattr(self._processor.image_processor, kind.needs)
        return (kind if fits else Budget)(self._processor, round(request.max_megapixels * MEGAPIXEL))

    def _question(self, request: Request, media: Media, hidden: list[str]) -> list[Part]:
        text = _words_of(request)
        words = [text_part(self._literals.hide(text, hidden))] if text else []
        # Gemma's model card: images before the text, audio after it.
        return [*media.images_of(request), *media.video_of(request), *words, *media.audio_of(request)]

    def _process(self, text: str, system: str, media: Media) -> dict[str, Tensor]:
        start = self._tokenizer.bos_token
        adds_start = not (start and text.startswith(start))
        if media.leaves_only_text:  # a processor spends milliseconds on its options
            return {"input_ids": torch.from_numpy(self._system_prompts.encode(text, system, adds_start))[None]}
        options: dict[str, Any] = {"add_special_tokens": adds_start}
        options |= {"padding": False, "truncation": False, "max_length": None}  # whatever the tokenizer was saved with
        if self._processor is not self._tokenizer:
            options = {"text_kwargs": options}
        try:
            inputs = media.processed(text, options)
            for name in ("input_ids", "attention_mask"):  # transformers would walk each list in Python
                if isinstance(inputs.get(name), list):
                    inputs[name] = torch.from_numpy(np.array(inputs[name], np.int64))
            inputs.convert_to_tensors("pt")  # only now: the processor counts placeholders slowly in a tensor
        except (ValueError, TypeError) as error:
            raise FoveaError(f"The model's processor refuses this request: {error}") from error
        return {name: value for name, value in inputs.items() if name != "labels"}  # PaliGemma adds them, for training


def _questions(request: Request) -> list[Request]:
    return [*(turn.request for turn in request.history), request]


def _messages(request: Request, ask: Callable[[Request], list[Part]], quote: Callable[[str], str]) -> list[Message]:
    messages: list[Message] = []
    for turn in request.history:
        messages += [("user", ask(turn.request)), ("assistant", [text_part(quote(turn.answer))])]
    return [*messages, ("user", ask(request))]


def _words_of(request: Request) -> str:
    text = f"{typed(request.prompt)}\n\n{typed(request.instructions)}".strip()
    if "json" not in text.lower() and (schema := schema_text(request.json_schema)):
        # The grammar only forbids tokens. To choose well among the rest, the model has to read the schema.
        text = f"{text}\n\nAnswer in JSON, following this schema: {schema}".lstrip()
    return text


def _stop_tokens(tokenizer: Any, generation_config: Any, logit_width: int) -> tuple[int, ...]:
    listed = getattr(generation_config, "eos_token_id", None)
    added = tokenizer.added_tokens_encoder
    stops = [*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id]
    stops += [added.get(token) for token in _ENDS_OF_TURN]
    return tuple(dict.fromkeys(token for token in stops if token is not None and token < logit_width))
