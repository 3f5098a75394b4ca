"""Reads the LLVM IR of a compiled kernel, as far as a simulator needs it."""

import re
import struct
from dataclasses import dataclass
from functools import cache

import numpy as np

# Floats of two bytes are kept as their bits. A pointer is a number.
_STORAGE = {"i1": "?", "i8": "u1", "i16": "u2", "half": "u2", "bfloat": "u2", "i32": "u4", "float": "f4"}
_STORAGE |= {"i64": "u8", "ptr": "u8"}
_TYPE = r"<\d+ x \w+>|ptr(?: addrspace\(\d\))?|i\d+|float|half|bfloat|void"
_FLAGS = re.compile(r"\b(?:tail|nuw|nsw|nusw|nneg|exact|disjoint|samesign|inbounds|noundef|nonnull|inreg) ")
_ATTRIBUTES = re.compile(r"\b(?:dereferenceable|range|captures)\([^)]*\) |\b(?:readonly|readnone|writeonly) ")


@dataclass(frozen=True)
class Type:
    element: str
    count: int  # 1 for a scalar
    space: int = 0  # of a pointer

    @property
    def storage(self) -> np.dtype:
        return np.dtype(_STORAGE[self.element])


@dataclass(frozen=True)
class Instruction:
    result: str | None
    opcode: str
    text: str  # what follows the opcode


@dataclass
class Function:
    parameters: list[tuple[Type, str]]
    blocks: dict[str, list[Instruction]]  # the first is the entry


def parse(ir: str) -> Function:
    """The module's one kernel."""
    ((header, body),) = re.findall(r"^define [^@]*@\w+\((.*?)\) [^()\n]*\{\n(.*?)^}", ir, re.M | re.S)
    parameters = [typed(each) for each in split(_plain(header))]
    # The entry has no label. It takes the number after the parameters'.
    block: list[Instruction] = []
    blocks = {f"%{len(parameters)}": block}
    for line in body.splitlines():
        line = re.sub(r"(, !\w.*| #\d+.*|\s*;.*)$", "", line)
        if line.endswith(":"):
            blocks[f"%{line[:-1]}"] = block = []
        elif found := re.fullmatch(r"\s+(?:(%\S+) = )?(\w+) ?(.*)", _plain(line)):
            block.append(Instruction(*found.groups()))
        elif line.strip():
            raise NotImplementedError(line)
    return Function(parameters, blocks)


def _plain(text: str) -> str:
    """Without the promises that serve only the optimiser."""
    return _ATTRIBUTES.sub("", _FLAGS.sub("", text))


@cache
def split(text: str) -> tuple[str, ...]:
    """At the commas outside all brackets."""
    parts, depth, start = [], 0, 0
    for index, letter in enumerate(text):
        depth += (letter in "<([") - (letter in ">)]")
        if letter == "," and not depth:
            parts.append(text[start:index].strip())
            start = index + 1
    return (*parts, text[start:].strip()) if text else ()


@cache
def typed(text: str) -> tuple[Type, str]:
    """The type that `text` begins with, and the rest."""
    found = re.fullmatch(rf"({_TYPE}) ?(.*)", text)
    if not found:
        raise NotImplementedError(f"a type in {text}")
    name, rest = found.groups()
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", name):
        return Type(vector[2], int(vector[1])), rest
    return Type("ptr", 1, int(name[-2])) if "addrspace" in name else Type(name, 1), rest


@cache
def constant(kind: Type, text: str) -> np.ndarray:
    """(count,). Poison is all ones, which is NaN as a float and far out of bounds as an address."""
    if text.startswith("<"):
        return np.concatenate([constant(*typed(each)) for each in split(text[1:-1])])
    if text.startswith("splat"):
        return constant(*typed(text[len("splat (") : -1])).repeat(kind.count)
    if text.startswith("getelementptr"):
        unit, base, offset = split(text[text.index("(") + 1 : -1])
        assert unit == "i8", text
        return constant(*typed(base)) + constant(*typed(offset))
    size = kind.storage.itemsize
    bits = (_bits(kind.element, text) % 256**size).to_bytes(size, "little")
    return np.frombuffer(bits * kind.count, kind.storage)


def _bits(element: str, text: str) -> int:
    if text in ("zeroinitializer", "false", "@global_smem"):
        return 0
    if text == "true" or text in ("poison", "undef"):
        return 1 if element == "i1" else -1
    if element.startswith("i"):
        return int(text)
    if own := re.fullmatch(r"(?:0x[RH]|f0x)(\w+)", text):
        return int(own[1], 16)
    # Other hexadecimal floats are written as doubles.
    value = struct.unpack(">d", bytes.fromhex(text[2:]))[0] if text.startswith("0x") else float(text.partition("(")[0])
    if element == "half":
        return int(np.float16(value).view("u2"))
    return int(np.float32(value).view("u4")) >> (16 if element == "bfloat" else 0)
