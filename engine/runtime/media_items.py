"""A prompt's images, video frames and audio, as the smallest pieces that an encoder can take alone."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...errors import FoveaError
from ...kernels.transfer import upload
from ..chat.prompt import Prompt
from ..chat.prompt_media import Scaling
from ..media.pixels import Pixels, digest, encoder_inputs

Kind = Literal["image", "video", "audio"]
_VIDEO = "pixel_values_videos"
_PER_FRAME = _VIDEO, "video_position_ids", "num_frames_per_video"  # Gemma 4 is given each frame as a video


@dataclass(frozen=True, eq=False)
class MediaItem:
    kind: Kind
    places: np.ndarray  # of its tokens in the prompt
    content: Pixels | dict[str, Tensor]  # an image, or a part of the processor's result
    scaling: Scaling | None = None

    @cached_property
    def key(self) -> Hashable:
        if isinstance(self.content, Pixels):
            return self.content.key
        return "".join(digest(values, name) for name, values in self.content.items())

    @property
    def pixels(self) -> int:
        """Roughly: a measure of the encoder's activations."""
        if isinstance(self.content, Pixels):
            return prod(self.content.seen)
        return max(values.numel() for values in self.content.values()) // 3

    def goes_with(self, other: "MediaItem") -> bool:
        """Whether one call of the encoder can take both."""
        if isinstance(self.content, Pixels) and isinstance(other.content, Pixels):
            return self.content.budget.pixels == other.content.budget.pixels
        return self.kind == other.kind == "video" and self._shapes == other._shapes

    @property
    def _shapes(self) -> list[torch.Size]:
        return [] if isinstance(self.content, Pixels) else [values.shape[1:] for values in self.content.values()]


def media_items(prompt: Prompt, config: Any) -> Iterator[MediaItem]:
    inputs = prompt.inputs

    def places_of(kind: Kind) -> np.ndarray:
        return np.flatnonzero(inputs["input_ids"][0].numpy() == getattr(config, f"{kind}_token_id"))

    if prompt.images:
        places, ends = places_of("image"), np.cumsum([image.budget.tokens(image.seen) for image in prompt.images])
        check_count(int(ends[-1]), len(places))
        for image, own in zip(prompt.images, np.split(places, ends[:-1]), strict=True):
            yield MediaItem("image", own, image)
    if "video_grid_thw" in inputs:  # Qwen's encoder attends within each pair of frames
        grids = [[1, height, width] for count, height, width in inputs["video_grid_thw"].tolist() for _ in range(count)]
        sizes, places = [prod(grid) for grid in grids], places_of("video")
        ends = np.cumsum(sizes) * len(places) // sum(sizes)
        for grid, patches, own in zip(grids, inputs[_VIDEO].split(sizes), np.split(places, ends[:-1]), strict=True):
            yield MediaItem(
                "video", own, {_VIDEO: patches, "video_grid_thw": torch.tensor([grid])}, prompt.video_scaling
            )
    elif _VIDEO in inputs:
        for frame, run in enumerate(runs_of(places_of("video"))):
            content = {name: inputs[name][frame : frame + 1] for name in _PER_FRAME if name in inputs}
            yield MediaItem("video", np.arange(*run), content)
    if "input_features" in inputs:
        content = {name: inputs[name] for name in ("input_features", "input_features_mask")}
        yield MediaItem("audio", places_of("audio"), content)


def inputs_of(items: Sequence[MediaItem], device: torch.device) -> dict[str, Any]:
    """The encoder's arguments for items that go together."""
    contents: list[Any] = [item.content for item in items]
    if items[0].kind == "image":
        inputs = encoder_inputs(contents, device)
    else:
        inputs = {name: torch.cat([content[name] for content in contents]) for name in contents[0]}
    for name, values in inputs.items():
        if isinstance(values, Tensor) and not name.endswith("grid_thw"):  # Qwen's encoders read those on the host
            inputs[name] = upload(values, device)
    if items[0].scaling:
        inputs[_VIDEO] = items[0].scaling.applied(inputs[_VIDEO])
    return inputs


def runs_of(places: np.ndarray) -> list[tuple[int, int]]:
    """Rising numbers as ranges."""
    parts = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]


def check_count(features: int, placeholders: int) -> None:
    if features != placeholders:
        raise FoveaError(
            f"The prompt has room for {placeholders} tokens of images or audio, and there are {features}. "
            "Copy the processor's files from the original model, or set decoder to stock."
        )
