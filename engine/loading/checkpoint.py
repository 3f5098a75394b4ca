"""A folder's safetensors files as a state dict whose tensors are read only when they are asked for."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import FoveaError

_SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class Stored:
    """transformers reads a lazy tensor by indexing it with `...`."""

    read: Callable[[str], Tensor]
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(self.key)[index]


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        raise FoveaError(
            f"{folder} has no model.safetensors, and Fovea loads no other format. "
            "Finish its download, or choose a safetensors release."
        )
    try:
        files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FoveaError(f"{index} is damaged. Download the model again.") from error
    if absent := [file.name for file in files if not file.is_file()]:
        raise FoveaError(f"{folder} lacks {', '.join(absent)}. Finish its download.")
    return files


@contextmanager
def lazy_state(
    folder: Path, fp8_block: tuple[int, int] | None, dtype: torch.dtype, watch: Callable[[], None]
) -> Iterator[dict[str, Stored]]:
    """Block-scaled FP8 weights come out in `dtype`, multiplied by their scales."""
    holders: dict[str, Any] = {}

    def read(key: str) -> Tensor:
        watch()
        tensor: Tensor = holders[key].get_tensor(key)
        scale = key + _SCALE_SUFFIX
        if fp8_block and scale in holders:
            return _scaled(key, tensor, holders[scale].get_tensor(scale), fp8_block, dtype)
        if tensor.ndim >= 2 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise FoveaError(
                f"{key} in {folder} is stored as {tensor.dtype} without scales that Fovea can read. "
                "Choose the original model, and set precision to int8 or int4."
            )
        return tensor

    with ExitStack() as opened:
        for file in weight_files(folder):
            try:
                # A mapped file would keep every page that was read in this process's memory.
                holder = opened.enter_context(safe_open(file, framework="pt", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise FoveaError(
                    f"{file} is truncated or damaged ({error}). Delete it and download it again."
                ) from error
            holders.update(dict.fromkeys(holder.keys(), holder))
        yield {key: Stored(read, key) for key in holders if not (fp8_block and key.endswith(_SCALE_SUFFIX))}


def _scaled(key: str, codes: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    *stack, rows, columns = codes.shape
    if scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])) or not scales.is_floating_point():
        raise FoveaError(f"The FP8 scales of {key} do not match its blocks. Choose the original model.")
    out = torch.empty(codes.shape, dtype=dtype)
    # One row of blocks at a time stays in the CPU's cache.
    for band, start in enumerate(range(0, rows, block[0])):
        factors = scales[..., band, None, :].float().repeat_interleave(block[1], dim=-1)[..., :columns]
        out[..., start : start + block[0], :] = codes[..., start : start + block[0], :].float().mul_(factors)
    return out
