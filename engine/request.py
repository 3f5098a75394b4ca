"""What is asked of a model, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

    ImageSource = Image | Path | str  # a file is read when its turn comes, off the GPU's thread

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Clip:
    """Frames of a video, each with its time in seconds."""

    frames: Sequence[Image]
    times: Sequence[float]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class VideoFile:
    """A video to be sampled from its stream. As in ComfyUI, a trim is on the file's clock, which may start late."""

    source: Path | str | BytesIO
    start: float = 0.0
    duration: float = 0.0  # 0 means to the end


@dataclass(frozen=True)
class Audio:
    samples: np.ndarray  # (channels, samples), float32
    rate: int


@dataclass(frozen=True)
class Request:
    """One question. The fields are named after the inputs of the Generate node."""

    prompt: str = ""
    images: Sequence[ImageSource] = ()
    video: Clip | VideoFile | Path | str | None = None
    audio: Audio | None = None
    history: Sequence[Turn] = ()
    system_prompt: str = ""
    max_tokens: int = 512
    sampling: Literal["model", "greedy", "custom"] = "model"
    seed: int = 0
    max_megapixels: float = 1.0  # of 1024 x 1024 pixels, as in ComfyUI
    max_frames: int = 16
    thinking: Literal["auto", "on", "off"] = "auto"
    thinking_budget: int = 0  # 0 sets no budget
    json_schema: str | dict[str, Any] = ""
    temperature: float = 0.7
    top_p: float = 0.9
    top_k: int = 20
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    instructions: str = ""
    start_with: str = ""
    banned_phrases: str | Sequence[str] = ""  # as text, one a line
    presence_penalty: float = 0.0
    trim: bool = False

    def variations(self, count: int) -> list[Request]:
        """The same question from `seed`, `seed` + 1, and so on."""
        return [replace(self, seed=(self.seed + step) % 2**64 if step else self.seed) for step in range(count)]


@dataclass(frozen=True)
class Turn:
    """An earlier question, with its media, and the answer to it."""

    request: Request
    answer: str


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    finish_reason: FinishReason
    prompt_tokens: int
    frames: int  # images and video frames that the model got
    tokens: int
    first_token_seconds: float
    decode_seconds: float
    seen_sizes: tuple[tuple[int, int], ...] = ()  # width and height of each image as the model got it
