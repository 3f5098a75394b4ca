"""Reads the images, videos and audio of a conversation, and lays them out for the processor."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import BatchFeature
from transformers.video_utils import VideoMetadata

from ...errors import FoveaError
from ...kernels.transfer import upload
from ..cancellation import check_cancelled
from ..limits import MAX_VIDEO_MEGAPIXELS
from ..loading.weights import tokenizer_of
from ..media.audio import as_heard
from ..media.budget import MEGAPIXEL, Budget, Frames, Size
from ..media.images import as_rgb
from ..media.pixels import Pixels
from ..media.video import sample
from ..request import Request

Part = dict[str, str]  # of a message, in the form that chat templates read

_TICKS = 1000  # processors want frame numbers and a rate; at this rate, any time has a number
_OUTLINES: WeakKeyDictionary[Any, tuple[object, BatchFeature]] = WeakKeyDictionary()  # each processor's latest


@dataclass(frozen=True)
class Scaling:
    """The processor's last steps, left to the device: a video then takes a quarter of the bytes to make and copy."""

    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, processor: Any) -> "Scaling":
        mean, spread = (torch.tensor(values).view(3, 1) for values in (processor.image_mean, processor.image_std))
        return cls(mean * (1 / processor.rescale_factor), spread * (1 / processor.rescale_factor))

    def applied(self, patches: Tensor) -> Tensor:
        mean, spread = upload(torch.stack([self.mean, self.spread]), patches.device)
        return (patches.unflatten(1, (3, -1)) - mean).div_(spread).flatten(1)


class _Outliner:
    """Stands in for the image processor, so that the processor writes its placeholders without touching a pixel."""

    def __init__(self, image_processor: Any, outline: dict[str, Any]) -> None:
        self._image_processor, self._outline = image_processor, outline

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image_processor, name)

    def __call__(self, *_: Any, **__: Any) -> BatchFeature:
        return BatchFeature(self._outline)


class Media:
    """`check_room(tokens)` raises when that many do not fit, so that an overfull prompt is refused early."""

    def __init__(self, budget: Budget, check_room: Callable[[int], None], compact: bool, text_tokens: int) -> None:
        self._budget = budget
        self._check_room = check_room
        self._compact = compact
        self.images: list[Pixels] = []
        self._clips: list[Frames] = []
        self._audios: list[np.ndarray] = []
        self._tokens = text_tokens
        self.frames = 0
        self.notes: list[str] = []
        self.video_scaling: Scaling | None = None
        self.seen_sizes: list[Size] = []

    def images_of(self, request: Request) -> list[Part]:
        budget = self._budget
        for source in request.images:
            check_cancelled()
            image = budget.fitted(as_rgb(source, max(budget.pixels, MEGAPIXEL)), budget.pixels)
            self.images.append(Pixels(image, budget))
            self.seen_sizes.append(self.images[-1].seen)
            self._count(1, budget.tokens(self.seen_sizes[-1]))
        return [{"type": "image"} for _ in request.images]

    def video_of(self, request: Request) -> list[Part]:
        if request.video is None:
            return []
        budget = self._budget
        if request.max_frames * budget.frame_pixels > MAX_VIDEO_MEGAPIXELS * MEGAPIXEL:
            raise FoveaError(
                f"The frames of a video may hold {MAX_VIDEO_MEGAPIXELS} megapixels in all. "
                "Lower max_frames or max_megapixels."
            )
        # A model with one image size may see more of a frame than the budget asks.
        square = budget.seen((4096, 4096), budget.frame_pixels)
        pixels = max(budget.frame_pixels, square[0] * square[1])

        def tokens(size: Size, times: Sequence[float]) -> int:
            stamps = tokenizer_of(budget.processor)(budget.stamps(times), add_special_tokens=False)["input_ids"]
            return budget.clip_tokens(budget.seen(size, budget.frame_pixels), len(times)) + sum(map(len, stamps))

        def admit(size: Size, times: Sequence[float]) -> None:
            self._check_room(self._tokens + tokens(size, times))

        clip = sample(request.video, request.max_frames, pixels, admit)
        self._count(len(clip.frames), tokens(clip.frames[0].size, clip.times))
        self.notes += clip.notes
        if len(clip.frames) > budget.most_frames:
            self.notes.append(f"This model is made for videos of up to {budget.most_frames} frames. Lower max_frames.")
        frames = []
        for frame in clip.frames:
            check_cancelled()
            frames.append(budget.fitted_frame(frame))
        if budget.takes_video:
            self._clips.append((_planes(frames), clip.times))
            line = budget.time_line(clip.times)
            return [{"type": "video"}, *([text_part(line)] if line else [])]
        self.images += [Pixels(frame, budget) for frame in frames]
        return [part for stamp in budget.stamps(clip.times) for part in (text_part(stamp), {"type": "image"})]

    def audio_of(self, request: Request) -> list[Part]:
        if request.audio is None:
            return []
        processor = self._budget.processor
        longest = processor.audio_seq_length * processor.audio_ms_per_token / 1000
        self._audios.append(as_heard(request.audio, processor.feature_extractor.sampling_rate, longest))
        return [{"type": "audio"}]

    @property
    def leaves_only_text(self) -> bool:
        """Whether the tokens are all that is wanted of the processor."""
        return self._compact and not (self.frames or self._audios)

    def processed(self, text: str, options: dict[str, Any]) -> BatchFeature:
        """The processor's result for the rendered conversation. A compact one has nothing of the images' pixels."""
        budget, processor = self._budget, self._budget.processor
        if not (self._compact and self.images and budget.side):
            return self._through_processor(text, options)
        if self._clips or self._audios:
            return self._widened(self._through_processor(text, options))
        # Until it is widened, the result is the same for all images, and most runs ask one question about many.
        key, known = (text, len(self.images)), _OUTLINES.get(processor)
        if known is None or known[0] != key:
            known = _OUTLINES[processor] = key, self._through_processor(text, options)
        return self._widened(known[1])

    def _through_processor(self, text: str, options: dict[str, Any]) -> BatchFeature:
        budget, processor = self._budget, self._budget.processor
        layout = {"input_data_format": "channels_first", "return_tensors": "pt"}
        if self.images:
            planes = [image.values.permute(2, 0, 1) for image in self.images]
            if self._compact:
                processor = copy(processor)
                outline = budget.outline([(budget.side,) * 2 if budget.side else each.seen for each in self.images])
                processor.image_processor = _Outliner(processor.image_processor, outline)
            else:
                planes = [each.contiguous() for each in planes]  # patches are cut from these over twice as fast
            options |= {"images": [planes], "images_kwargs": budget.image_options() | layout}
        if self._clips:
            text, clips = budget.with_videos(text, self._clips)
            own = budget.video_options() | layout | self._unscaled_video(processor.video_processor)
            own |= {"do_sample_frames": False, "video_metadata": [_metadata(times) for _, times in clips]}
            options |= {"videos": [pixels for pixels, _ in clips], "videos_kwargs": own}
        if self._audios:
            options |= {"audio": self._audios, "audio_kwargs": {"padding": "longest", "return_tensors": "pt"}}
        return processor(text=[text], **options)

    def _widened(self, narrow: BatchFeature) -> BatchFeature:
        """Each image's one placeholder as all of them, since the tokenizer takes milliseconds over a thousand."""
        budget, sizes = self._budget, [image.seen for image in self.images]
        inputs = BatchFeature(dict(narrow))
        repeats = np.ones(len(inputs["input_ids"][0]), np.int64)
        places = np.asarray(inputs["input_ids"][0]) == budget.processor.image_token_id
        if places.sum() != len(sizes):
            raise ValueError(f"its chat template has room for {places.sum()} images, not {len(sizes)}")
        repeats[places] = list(map(budget.tokens, sizes))
        for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
            if name in inputs:
                inputs[name] = torch.from_numpy(np.repeat(inputs[name], repeats, axis=1)).long()
        inputs.update(budget.outline(sizes))
        return inputs

    def _unscaled_video(self, processor: Any) -> dict[str, bool]:
        if not (self._compact and self._budget.planar_patches and processor.do_rescale and processor.do_normalize):
            return {}
        self.video_scaling = Scaling.of(processor)
        return {"do_rescale": False, "do_normalize": False}

    def _count(self, frames: int, tokens: int) -> None:
        self.frames += frames
        self._tokens += tokens
        self._check_room(self._tokens)


def _planes(frames: list[Image]) -> Tensor:
    """(frames, 3, height, width)"""
    planes = [np.frombuffer(frame.tobytes("raw", band), np.uint8) for frame in frames for band in "RGB"]
    return torch.from_numpy(np.stack(planes).reshape(len(frames), 3, frames[0].height, frames[0].width))


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def _metadata(times: Sequence[float]) -> VideoMetadata:
    count = len(times)
    step = (times[-1] - times[0]) / (count - 1) if count > 1 else 1.0
    numbers = [round(time * _TICKS) for time in times]
    return VideoMetadata(total_num_frames=max(1, round(count * step * _TICKS)), fps=_TICKS, frames_indices=numbers)
