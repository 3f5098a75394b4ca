"""The ways in which ComfyUI stores a quantised weight."""

import json
import re
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ...kernels.formats.matrix import Matrix
from ...kernels.formats.packing import pack, packed_bytes
from ...kernels.formats.published import from_rows
from ..families.blueprint import NotAsReleased
from .shards import Shards
from .source import Quantised, Stored

COMPANIONS = re.compile(
    r"(^|\.)(scaled_fp8|comfy_quant|weight_scale(_2)?|scale_(weight|input)|input_scale|pre_quant_scale)$"
)
_BY_TYPE = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_KEPT = {"float8_e4m3fn": "fp8", "int8_tensorwise": "int8"}
_NIBBLES = "nvfp4", "convrot_w4a4"
_FORMATS = {*_BY_TYPE.values(), *_KEPT, *_NIBBLES, "mxfp8"}
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class ComfyWeights:
    def __init__(self, files: Shards) -> None:
        self._files = files
        layers = json.loads(files.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        self._stated: dict[str, dict[str, Any]] = {f"{layer}.weight": settings for layer, settings in layers.items()}
        for key in files.keys:
            if key.endswith(".comfy_quant"):
                self._stated[key.removesuffix("comfy_quant") + "weight"] = json.loads(files.read(key).numpy().tobytes())

    def format(self, key: str) -> str | None:
        """ComfyUI's name for it, or None for a dense tensor."""
        stored = self._files.dtype(key)
        name = self._stated.get(key, {}).get("format") or _BY_TYPE.get(stored)
        if name not in _FORMATS and (name or stored in ("I8", "U8")):
            raise NotAsReleased(f"{key} is quantised as {name or stored}, which Fovea does not read")
        return name

    def shape(self, key: str) -> tuple[int, ...]:
        shape = self._files.shape(key)
        return (shape[0], 2 * shape[1]) if self.format(key) in _NIBBLES else shape

    def kept_as(self, key: str) -> str | None:
        """The precision that holds it exactly. The others are rounded again, to int8."""
        plain = not self._rotation(key) and self._beside(key, "pre_quant_scale") is None
        return _KEPT.get(self.format(key) or "") if plain else None

    def lazy(self, key: str, shape: torch.Size) -> Stored | Quantised:
        if self.format(key) is None:
            return Stored(lambda _: self._files.read(key).reshape(shape), key)
        if len(shape) != 2:
            return Stored(lambda _: self.dense(key).reshape(shape), key)
        return Quantised(partial(self._matrix, key), packed_bytes(shape, 8), partial(self.dense, key))

    def dense(self, key: str) -> Tensor:
        format, codes = self.format(key), self._codes(key)
        if format == "nvfp4":
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
            weight = table[torch.stack((codes >> 4, codes & 15), dim=-1).flatten(1).int()]
            scales = self._scale(key).view(torch.float8_e4m3fn).float() * self._scale(key, "weight_scale_2").float()
            weight = _by_blocks(weight, scales, 16)
        elif format == "mxfp8":
            weight = _by_blocks(codes.float(), (self._scale(key).view(torch.uint8).float() - 127).exp2(), 32)
        else:
            if format == "convrot_w4a4":
                codes = torch.stack((codes << 4 >> 4, codes >> 4), dim=-1).flatten(1)
            scales = self._scale(key).float()
            weight = codes.float() * (scales.view(-1, 1) if scales.numel() > 1 else scales.view(()))
        if size := self._rotation(key):
            weight = (weight.unflatten(1, (-1, size)) @ _hadamard(size)).flatten(1)
        inputs = self._beside(key, "pre_quant_scale")
        return weight if inputs is None else weight * self._files.read(inputs).float()

    def _matrix(self, key: str, device: torch.device) -> Matrix:
        if self.kept_as(key):
            return from_rows(self._codes(key), self._scale(key).flatten(), device)
        return pack(self.dense(key), 8, device)

    def _codes(self, key: str) -> Tensor:
        types = {"nvfp4": torch.uint8, "float8_e5m2": torch.float8_e5m2, "convrot_w4a4": torch.int8}
        types["int8_tensorwise"] = torch.int8
        return self._files.read(key).view(types.get(self.format(key) or "", torch.float8_e4m3fn))

    def _beside(self, key: str, *names: str) -> str | None:
        keys = (key.removesuffix("weight") + name for name in names if key.endswith("weight"))
        return next((other for other in keys if other in self._files.keys), None)

    def _scale(self, key: str, name: str = "weight_scale") -> Tensor:
        if found := self._beside(key, name, "scale_weight"):
            return self._files.read(found)
        if self.format(key) not in _BY_TYPE.values():
            raise NotAsReleased(f"{key} lacks its {name}")
        return torch.ones(())

    def _rotation(self, key: str) -> int:
        """How many columns were mixed with one another before they were rounded."""
        stated = self._stated.get(key, {})
        settings = (stated["params"] if isinstance(stated.get("params"), dict) else {}) | stated
        rotated = settings.get("convrot") or self.format(key) == "convrot_w4a4"
        return int(settings.get("convrot_groupsize", 256)) if rotated else 0


def _by_blocks(weight: Tensor, tiled: Tensor, block: int) -> Tensor:
    """The scales lie in cuBLAS's tiles, of 128 rows by 4 blocks."""
    rows, blocks = len(weight), weight.shape[1] // block
    scales = tiled.reshape(-1, -(-blocks // 4), 32, 4, 4).permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    return (weight.view(rows, blocks, block) * scales[:rows, :blocks, None]).flatten(1)


def _hadamard(size: int) -> Tensor:
    seed = 1 - 2 * torch.eye(4).flip(0)
    return reduce(torch.kron, [seed] * (size.bit_length() // 2)) / size**0.5
