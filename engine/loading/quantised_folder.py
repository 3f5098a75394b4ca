"""The weights of a folder that was published in FP8, AWQ, GPTQ, compressed-tensors or bitsandbytes' four bits."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import FoveaError
from ...kernels.formats.matrix import Matrix, concatenated
from ...kernels.formats.published import from_affine, from_fp8_blocks, from_rows, from_table
from ..families.key_names import bare_name
from .shards import Shards
from .source import Quantised

Settings = dict[str, Any]
Shape = tuple[int, ...]

_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_CODES = re.compile(r"(.*\.)(?:qweight|weight_packed)")
# What goes with a weight. Fovea does not round activations, so it has no use for their scales.
_COMPANIONS = re.compile(
    r"(_scale_inv|\.(qweight|qzeros|scales|g_idx|weight_(packed|scale|shape|zero_point|g_idx)|[kv]_scale"
    r"|input_(scale|zero_point)|activation_scale|weight\.(nested_)?(absmax|quant_map)|weight\.quant_state\..*))$"
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each column among a word's nibbles


def method_of(settings: Settings) -> str | None:
    return "bitsandbytes" if "load_in_4bit" in settings or "load_in_8bit" in settings else settings.get("quant_method")


def bits_of(settings: Settings, has_experts: bool) -> int | None:
    """The width of the weights, or None where the kernels cannot read this variant of the format."""
    method = method_of(settings)
    if method == "fp8":
        return 8 if (settings.get("weight_block_size") or [128])[-1] % 128 == 0 else None
    if method == "bitsandbytes":
        return 4 if settings.get("load_in_4bit") else None
    if method in ("awq", "gptq"):
        layout = str(settings.get("version", "gemm") if method == "awq" else _gptq_layout(settings)).lower()
        plain = layout in ("gemm", "gptq", "gptq_v2") and not settings.get("dynamic") and not settings.get("rotation")
        reordered = has_experts and settings.get("desc_act")  # a stack of experts has one order of columns
        bits = settings.get("bits", 4)
        fits = bits in ((4,) if method == "awq" else (4, 8)) and _suits(settings.get("group_size", 128))
        return bits if plain and fits and not reordered else None
    if method == "compressed-tensors" and not (settings.get("transform_config") or settings.get("sparsity_config")):
        schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        packed = settings.get("format") == "pack-quantized"
        widths = {scheme.get("num_bits") if _is_readable(scheme, packed, has_experts) else None for scheme in schemes}
        return None if None in widths else min(widths, default=None)  # type: ignore[type-var]
    return None


def _gptq_layout(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq")


def _suits(group: int | None) -> bool:
    return group in (None, -1) or int(group or 0) % 32 == 0


def _is_readable(scheme: Settings, packed: bool, has_experts: bool) -> bool:
    if packed:
        reordered = has_experts and scheme.get("actorder") in (True, "group", "dynamic")
        integers = scheme.get("type") == "int" and scheme.get("num_bits") in (4, 8)
        return integers and _suits(scheme.get("group_size")) and scheme.get("strategy") != "tensor" and not reordered
    blocks = scheme.get("type") == "float" and scheme.get("block_structure") == [128, 128]
    whole_rows = scheme.get("strategy") in ("tensor", "channel")
    return scheme.get("num_bits") == 8 and scheme.get("symmetric", True) and (whole_rows or blocks)


class QuantisedFolder:
    """`shapes` has the shape of each of the model's tensors by its bare name."""

    def __init__(self, files: Shards, settings: Settings, shapes: dict[str, torch.Size]) -> None:
        self._files, self._settings, self._shapes = files, settings, shapes
        self.weights: dict[str, Quantised] = {}  # by the key that each would have if it were dense
        for key in files.keys:
            dense_key = f"{packed[1]}weight" if (packed := _CODES.fullmatch(key)) else key
            if not (_COMPANIONS.search(dense_key)) and (weight := self._quantised(key, dense_key)):
                self.weights[dense_key] = weight
        self.dense = [key for key in files.keys if key not in self.weights and not _COMPANIONS.search(key)]
        self.weights |= dict(self._stacks())

    def _quantised(self, key: str, dense_key: str) -> Quantised | None:
        files, module = self._files, dense_key.removesuffix("weight")
        read: Callable[[torch.device], Matrix]
        nbytes = files.count(key) * (4 if files.dtype(key) == "I32" else 1)
        if key.endswith("qweight"):
            read = partial(self._awq if method_of(self._settings) == "awq" else self._gptq, module)
            nbytes += 4 * files.count(f"{module}scales")
        elif key.endswith("weight_packed"):
            read, nbytes = partial(self._compressed, module), nbytes + 4 * files.count(f"{module}weight_scale")
        elif f"{key}.absmax" in files.keys:
            read, nbytes = partial(self._bitsandbytes, key), 0
            nbytes = files.count(f"{key}.absmax") * 36
        elif scale := next((name for name in (f"{key}_scale_inv", f"{key}_scale") if name in files.keys), None):
            read, nbytes = (
                partial(self._eight_bits, key, scale),
                nbytes + nbytes // 32 * (files.shape(scale)[-1:] > (1,)),
            )
        else:
            return None
        return Quantised(partial(_checked, key, read), nbytes)

    def _stacks(self) -> Iterator[tuple[str, Quantised]]:
        """Experts are published one by one, and run as two stacks."""
        experts: dict[str, dict[int, dict[str, Quantised]]] = {}
        for found in filter(None, map(_EXPERT.fullmatch, list(self.weights))):
            experts.setdefault(found[1], {}).setdefault(int(found[2]), {})[found[3]] = self.weights.pop(found[0])
        for module, members in experts.items():
            if not all(len(members.get(number, ())) == 3 for number in range(len(members))):
                raise FoveaError(f"Only some of {module} are quantised. Choose another release, or the original model.")
            for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                pieces = [members[number][part] for number in range(len(members)) for part in parts]
                nbytes = sum(piece.nbytes for piece in pieces)
                yield f"{module}.{stack}", Quantised(partial(_stacked, pieces, len(members)), nbytes)

    def _eight_bits(self, key: str, scale: str, device: torch.device) -> Matrix:
        values, scales = self._files.read(key), self._files.read(scale)
        block = tuple(self._settings.get("weight_block_size") or (128, 128))
        if values.ndim == 3 and values.shape != self._shapes.get(bare_name(key), values.shape):
            values, scales, block = values.mT, scales.mT, block[::-1]  # Qwen3-VL's experts are (inputs, outputs)
        *stack, rows, columns = values.shape
        if not scales.is_floating_point():
            raise ValueError("its scales are not floats")
        if scales.numel() == 1 or scales.shape == (*stack, rows, 1):
            return from_rows(values, scales.reshape(-1 if scales.numel() == 1 else (*stack, rows)), device)
        if scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])):
            raise ValueError("its scales do not match its blocks")
        return from_fp8_blocks(values, scales, (block[0], block[1]), device)

    def _awq(self, module: str, device: torch.device) -> Matrix:
        def in_order(name: str) -> Tensor:
            return _fields(self._files.read(module + name).to(device), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES]

        codes, steps = in_order("qweight").flatten(1).T, self._files.read(f"{module}scales").T
        return from_affine(
            codes, steps, in_order("qzeros").flatten(1).T, 4, _group(codes, steps, self._settings), device
        )

    def _gptq(self, module: str, device: torch.device) -> Matrix:
        read, bits = self._files.read, self._settings.get("bits", 4)
        codes, steps = _fields(read(f"{module}qweight").to(device).T, bits), read(f"{module}scales").T
        zeros = read(f"{module}qzeros")
        if _gptq_layout(self._settings) != "gptq_v2":  # one was taken from each field of a word, with borrows
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        group = _group(codes, steps, self._settings)
        return self._grouped(codes, steps, _fields(zeros, bits).T, bits, group, f"{module}g_idx", device)

    def _compressed(self, module: str, device: torch.device) -> Matrix:
        read = self._files.read
        words, steps = read(f"{module}weight_packed").to(device), read(f"{module}weight_scale")
        rows, columns = read(f"{module}weight_shape").tolist()
        bits = 4 if words.shape[1] == -(-columns // 8) else 8
        zeros = torch.full(steps.shape, 1 << bits - 1)
        if f"{module}weight_zero_point" in self._files.keys:
            zeros = _fields(read(f"{module}weight_zero_point").T, bits).T[:rows]
        codes = _fields(words, bits)[:, :columns]
        return self._grouped(codes, steps, zeros, bits, _group(codes, steps, {}), f"{module}weight_g_idx", device)

    def _grouped(
        self, codes: Tensor, steps: Tensor, zeros: Tensor, bits: int, group: int, groups_key: str, device: torch.device
    ) -> Matrix:
        """A quantiser that took the columns in order of importance leaves each group's columns scattered."""
        groups = self._files.read(groups_key) if groups_key in self._files.keys else torch.zeros(1)
        if bool((groups.diff() >= 0).all()):
            return from_affine(codes, steps, zeros, bits, group, device)
        order = groups.argsort(stable=True).to(device)
        return from_affine(codes[:, order], steps, zeros, bits, group, device).with_columns(order.argsort())

    def _bitsandbytes(self, key: str, device: torch.device) -> Matrix:
        read = self._files.read
        kind = "nf4" if f"{key}.quant_state.bitsandbytes__nf4" in self._files.keys else "fp4"
        state = json.loads(read(f"{key}.quant_state.bitsandbytes__{kind}").numpy().tobytes())
        steps, block, (rows, columns) = read(f"{key}.absmax"), state["blocksize"], state["shape"]
        if "nested_blocksize" in state:
            factors = read(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(steps)]
            steps = read(f"{key}.nested_quant_map")[steps.long()] * factors + state["nested_offset"]
        pairs = read(key).to(device).view(torch.uint8).flatten()
        codes = torch.stack((pairs >> 4, pairs & 15), dim=1).flatten()[: rows * columns]
        if columns % block == 0:
            return from_table(codes.view(rows, columns), steps.view(rows, -1), kind, block, device)
        # Its blocks run on from one row into the next, as in the vision encoders.
        values = read(f"{key}.quant_map").to(device)[codes.int()]
        values *= steps.to(device).repeat_interleave(block)[: len(values)]
        return Matrix(values.view(rows, columns), columns)


def _checked(key: str, read: Callable[[torch.device], Matrix], device: torch.device) -> Matrix:
    try:
        return read(device)
    except (KeyError, ValueError, IndexError) as error:
        raise FoveaError(
            f"{key} is not stored as config.json's quantization_config says ({error}). Choose the original model."
        ) from error


def _stacked(pieces: list[Quantised], experts: int, device: torch.device) -> Matrix:
    rows = concatenated([piece.matrix(device) for piece in pieces], 0)
    return rows.rearranged(lambda part: part.unflatten(0, (experts, -1)))


def _fields(words: Tensor, bits: int) -> Tensor:
    """The codes in each row of 32-bit words, lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)


def _group(codes: Tensor, steps: Tensor, settings: Settings) -> int:
    stated: int = settings.get("group_size", -1)
    return stated if stated > 0 else codes.shape[1] // steps.shape[1]
