"""Runs a kernel that was compiled for gfx12 on the CPU, by interpreting its LLVM IR.

That tests the source and all that Triton makes of it: layouts, addresses and barriers. It does not test LLVM's last
stage, from IR to machine code, and it knows nothing of time. A value is an array of (lanes, elements), and the lanes of
a workgroup go in step; `Lds` finds what another order would change. Whatever is not known here is an error.
"""

import re
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .cross_compile import Binary
from .llvm_ir import Function, Instruction, Type, constant, parse, split, typed
from .rdna4_memory import WAVE, DeviceMemory, Fault, Lds

Values = np.ndarray

_LDS, _CONSTANTS = 3, 4  # address spaces
_BUFFER_REACH = 2**31 - 2  # Triton masks a buffer access by giving it an offset beyond this


def _signed(x: Values) -> Values:
    return -x.astype("i1") if x.dtype == bool else x.view(f"i{x.itemsize}")


def _on_signed(operation: Callable[..., Values]) -> Callable[..., Values]:
    return lambda a, b: operation(_signed(a), _signed(b)).astype(a.dtype)


_ARITHMETIC: dict[str, Callable[..., Values]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "udiv": np.floor_divide},
    **{"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fdiv": np.divide},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "lshr": np.right_shift},
    **{"ashr": _on_signed(np.right_shift), "sdiv": _on_signed(lambda a, b: (a - np.fmod(a, b)) // b)},
    **{"smax": _on_signed(np.maximum), "smin": _on_signed(np.minimum), "umax": np.maximum, "umin": np.minimum},
    **{"maxnum": np.fmax, "exp2": np.exp2},
}
_COMPARISONS: dict[str, Callable[..., Values]] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "no": lambda a, b: np.isnan(a) | np.isnan(b)},
}


def simulate(binary: Binary, ir: str | None = None) -> None:
    """Do to the CPU tensors what the launch would do. `ir` stands in for the kernel's own."""
    function = parse(ir or binary.kernel.asm["llir"])
    memory = DeviceMemory([each for each in binary.arguments if isinstance(each, Tensor)])
    with np.errstate(all="ignore"):
        for place in product(*map(range, binary.grid)):
            _Workgroup(binary, function, memory, place).run()


class _Workgroup:
    def __init__(self, binary: Binary, function: Function, memory: DeviceMemory, place: tuple[int, ...]) -> None:
        self.blocks, self.memory, self.place, self.grid = function.blocks, memory, place, binary.grid
        self.lane = np.arange(binary.kernel.metadata.num_warps * WAVE)
        self.lds = Lds(binary.kernel.metadata.shared, len(self.lane))
        # The constants are not passed, and Triton adds pointers to scratch memory, which are not used.
        self.values = {
            name: self.everywhere(np.array(each.data_ptr() if isinstance(each, Tensor) else each).astype(kind.storage))
            for (kind, name), each in zip(function.parameters[:-2], binary.arguments, strict=False)
        }

    def everywhere(self, value: Values) -> Values:
        return np.tile(value, (len(self.lane), 1))

    def value(self, kind: Type, text: str) -> Values:
        return self.values[text] if text.startswith("%") else self.everywhere(constant(kind, text))

    def operands(self, text: str) -> list[Values]:
        return [self.value(*typed(each)) for each in split(text) if not each.startswith("align")]

    def run(self) -> None:
        previous, label = "", next(iter(self.blocks))
        while True:
            *body, last = self.blocks[label]
            # A block's phis all read the values from before it.
            self.values |= {str(each.result): self.phi(each.text, previous) for each in body if each.opcode == "phi"}
            for each in body:
                if each.opcode != "phi" and (result := self.execute(each)) is not None:
                    self.values[str(each.result)] = np.ascontiguousarray(result)
            if last.opcode == "ret":
                return
            previous, label = label, self.target(last)

    def phi(self, text: str, previous: str) -> Values:
        kind, rest = typed(text)
        sources = {label: value for value, label in (split(pair[1:-1]) for pair in split(rest))}
        return self.value(kind, sources[previous])

    def target(self, branch: Instruction) -> str:
        if branch.opcode != "br":
            raise NotImplementedError(branch)
        labels: list[str] = re.findall(r"label (%[^,]+)", branch.text)
        if len(labels) == 1:
            return labels[0]
        taken = self.value(*typed(split(branch.text)[0]))
        if taken.any() != taken.all():
            raise Fault("the lanes of a workgroup part at a branch, so a barrier might never be reached")
        return labels[0] if taken.all() else labels[1]

    def execute(self, instruction: Instruction) -> Values | None:
        opcode, text = instruction.opcode, instruction.text
        if opcode in _ARITHMETIC:
            kind, rest = typed(text)
            if kind.element in ("half", "bfloat"):
                raise NotImplementedError(instruction)
            return _ARITHMETIC[opcode](*(self.value(kind, each) for each in split(rest)))
        match opcode:
            case "icmp" | "fcmp":
                condition, _, text = text.partition(" ")
                kind, rest = typed(text)
                if opcode == "fcmp" and (condition, kind.element) != ("uno", "float"):
                    raise NotImplementedError(instruction)
                sides = [self.value(kind, each) for each in split(rest)]
                return _COMPARISONS[condition[-2:]](*(map(_signed, sides) if condition[0] == "s" else sides))
            case "bitcast" | "trunc" | "zext" | "sext" | "fptrunc":
                source, _, name = text.rpartition(" to ")
                return _convert(opcode, self.operands(source)[0], typed(name)[0])
            case "select":
                return np.where(*self.operands(text))
            case "extractelement":
                vector, index = self.operands(text)
                return np.take_along_axis(vector, index.astype(int), 1)
            case "insertelement":
                vector, element, index = self.operands(text)
                return np.where(np.arange(vector.shape[1]) == index, element, vector)
            case "shufflevector":
                *vectors, picks = self.operands(text)
                poison = self.value(Type(typed(text)[0].element, 1), "poison")
                return np.hstack([*vectors, poison])[:, _signed(picks[0])]
            case "getelementptr" if text.startswith("i8, "):
                base, offset = self.operands(text.removeprefix("i8, "))
                return base + _signed(offset).astype(base.dtype)
            case "load":
                name, pointer, *_ = split(text)
                return self.load(typed(name)[0], typed(pointer)[0].space, *self.operands(pointer))
            case "store" if typed(split(text)[1])[0].space == _LDS:
                stored, addresses = self.operands(text)
                self.lds.write(addresses, stored.view("u1"))
                return None
            case "fence":
                return None
            case "call":
                kind, rest = typed(text)
                if rest.startswith('asm sideeffect "",'):
                    return self.value(kind, "poison")
                name, _, arguments = rest.removeprefix("@llvm.").removeprefix("amdgcn.").partition("(")
                return self.call(kind, name, self.operands(arguments[:-1]))
        raise NotImplementedError(instruction)

    def load(self, kind: Type, space: int, addresses: Values) -> Values:
        if space == _LDS:
            return self.lds.read(addresses, kind.count * kind.storage.itemsize).view(kind.storage)
        if space == _CONSTANTS and kind == Type("i32", 1):  # the hidden arguments begin with the size of the grid
            return np.array(self.grid, "u4")[addresses // 4]
        raise NotImplementedError(f"a load from address space {space}")

    def call(self, kind: Type, name: str, arguments: list[Values]) -> Values | None:
        lane, (stem, _, rest) = self.lane, name.partition(".")
        if stem in _ARITHMETIC:
            return _ARITHMETIC[stem](*arguments)
        match stem:
            case "workitem" if rest == "id.x":
                return lane.astype("u4")[:, None]
            case "wave" if rest == "id":
                return (lane // WAVE).astype("u4")[:, None]
            case "workgroup":
                return self.everywhere(np.array(self.place["xyz".index(name[-1])], "u4"))
            case "implicitarg":
                return self.value(kind, "zeroinitializer")
            case "s" if rest == "barrier":
                self.lds.barrier()
                return None
            case "make" if rest.startswith("buffer.rsrc") and (arguments[2] == _BUFFER_REACH).all():
                return arguments[0]
            case "raw" if rest.startswith("ptr.buffer."):
                return self.buffer(kind, arguments)
            case "wmma" if rest.startswith("f32.16x16x16."):
                return _wmma(".bf16." in rest, *arguments)
            case "readlane":
                return arguments[0][lane // WAVE * WAVE + arguments[1][:, 0]]
            case "permlanex16":  # a nibble for each lane picks a lane of the wave's other half
                _, source, low, high, *_ = arguments
                picks = np.where(lane % 16 < 8, low[:, 0], high[:, 0]) >> lane % 8 * 4 & 15
                return source[(lane // 16 ^ 1) * 16 + picks]
            case "update" if rest.startswith("dpp"):
                _, source, *settings = arguments
                control, *masks = (int(each[0, 0]) for each in settings)
                if 0x110 < control < 0x120 and masks == [15, 15, 1]:  # shift each 16 lanes right, and fill with zeros
                    return np.where((lane % 16 >= control % 16)[:, None], source[lane - control % 16], 0)
        raise NotImplementedError(name)

    def buffer(self, kind: Type, arguments: list[Values]) -> Values | None:
        *stored, base, offsets, scalar_offsets, _ = arguments
        addresses, live = (base + offsets + scalar_offsets)[:, 0], offsets[:, 0] < _BUFFER_REACH
        if stored:
            self.memory.write(addresses[live], stored[0].view("u1")[live])
            return None
        loaded = np.zeros((len(live), kind.count), kind.storage)
        loaded[live] = self.memory.read(addresses[live], loaded[0].nbytes).view(kind.storage)
        return loaded


def _convert(opcode: str, source: Values, kind: Type) -> Values:
    if opcode == "bitcast":
        return source.view(kind.storage)
    if opcode == "fptrunc":
        dtype = {"half": torch.float16, "bfloat": torch.bfloat16}[kind.element]
        return torch.from_numpy(source).to(dtype).view(torch.uint16).numpy()
    if kind.element == "i1":
        source = source & 1
    return (_signed(source) if opcode == "sext" else source).astype(kind.storage)


def _wmma(bf16: bool, a: Values, b: Values, c: Values) -> Values:
    """Lane l holds row l % 16 of A and that column of B and C; each half of a wave has 8 of the 16 elements."""

    def by_lane(x: Values) -> Any:
        return x.reshape(-1, 2, 16, 8).transpose(0, 2, 1, 3).reshape(-1, 16, 16)

    a, b = ((x.astype("u4") << 16).view("f4") if bf16 else x.view("f2").astype("f4") for x in (a, b))
    columns: Values = by_lane(b) @ by_lane(a).transpose(0, 2, 1) + by_lane(c)
    return columns.reshape(-1, 16, 2, 8).transpose(0, 2, 1, 3).reshape(-1, 8)
