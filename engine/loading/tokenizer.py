"""Builds a tokenizer from the lists that a GGUF or a text encoder carries."""

import json
import re
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ..families.blueprint import NotAsReleased

_SPACE = "▁"
_ENDINGS, _BLANKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?", r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# How text is split into words, by GGUF's name for it. None is GPT-2's rule, after single digits.
_SPLITTERS = {
    "qwen2": _ENDINGS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _BLANKS,
    "qwen35": _ENDINGS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _BLANKS,
    "llama-bpe": _ENDINGS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _BLANKS,
    "smollm": None,
}
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN


@dataclass
class Vocabulary:
    tokens: list[str]
    kinds: list[int]
    splitter: str | None = None  # None for sentencepiece's pieces, which are not bytes
    merges: list[str] | None = None
    scores: list[float] = field(default_factory=list)  # rank the merges, where there is no list of them
    leading_space: bool = False


def from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    def stated(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    if (model := stated("model")) not in ("gpt2", "llama", "gemma4") or not stated("tokens"):
        raise NotAsReleased(f"its tokenizer is of the kind {model!r}" if model else "it has no tokenizer")
    splitter = stated("pre", "default") if model == "gpt2" else None
    leading_space = stated("add_space_prefix", True)
    merges = None if model == "llama" else stated("merges")
    return Vocabulary(stated("tokens"), stated("token_type"), splitter, merges, stated("scores", []), leading_space)


def from_folder(folder: Path, splitter: str) -> Vocabulary:
    """vocab.json, merges.txt and tokenizer_config.json."""
    by_id = {index: (token, 1) for token, index in json.loads((folder / "vocab.json").read_bytes()).items()}
    for index, added in json.loads((folder / "tokenizer_config.json").read_bytes())["added_tokens_decoder"].items():
        by_id[int(index)] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    tokens, kinds = zip(*(by_id[index] for index in range(len(by_id))), strict=True)
    lines = (folder / "merges.txt").read_text("utf-8").splitlines()
    return Vocabulary(list(tokens), list(kinds), splitter, [line for line in lines if not line.startswith("#version")])


def from_sentencepiece(model: bytes) -> Vocabulary:
    """Its own package does not say which pieces its maker added, so the message is read here."""
    pieces = [dict(_fields(value)) for number, value in _fields(model) if number == 1]
    scores = [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces]
    return Vocabulary([piece[1].decode() for piece in pieces], [piece.get(3, 1) for piece in pieces], scores=scores)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbered fields of a protocol buffer."""
    position = 0

    def number() -> int:
        nonlocal position
        value = shift = 0
        while message[position] > 127:
            value, shift, position = value | (message[position] & 127) << shift, shift + 7, position + 1
        position += 1
        return value | message[position - 1] << shift

    while position < len(message):
        name, wire = divmod(number(), 8)
        if wire == 0:
            yield name, number()
        else:
            size = number() if wire == 2 else {1: 8, 5: 4}[wire]
            position += size
            yield name, message[position - size : position]


def build(vocabulary: Vocabulary, marks: Collection[str] = (), template: str = "") -> Tokenizer:
    """`marks` are tokens that the model's processor needs."""
    tokens, kinds, in_bytes = list(vocabulary.tokens), list(vocabulary.kinds), vocabulary.splitter is not None
    while kinds[-1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):  # logits that belong to no token
        del tokens[-1], kinds[-1]
    # Gemma 3's image token lies past the end of some files' vocabularies. It only holds a place, so any id serves.
    spare = (index for index in reversed(range(len(tokens))) if re.fullmatch(r"<unused\d+>", tokens[index]))
    for mark, index in zip([mark for mark in marks if mark not in tokens], spare, strict=False):
        tokens[index], kinds[index] = mark, TokenType.CONTROL
    markup = {*marks, *re.findall(r"<[^<>\s]+>", template)}  # some files call Gemma's markup ordinary pieces
    for index, token in enumerate(tokens):
        if token in markup and kinds[index] == TokenType.NORMAL:
            kinds[index] = TokenType.CONTROL
    added = [index for index, kind in enumerate(kinds) if kind in (*_SPECIAL, TokenType.USER_DEFINED)]
    if not in_bytes:
        for index in added:  # llama.cpp writes these with plain spaces
            tokens[index] = tokens[index].replace(" ", _SPACE)
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = _of_bytes(vocabulary, ids) if in_bytes else _of_pieces(vocabulary, ids)
    tokenizer.add_tokens(
        [
            AddedToken(tokens[index], special=kinds[index] in _SPECIAL, normalized=_SPACE in tokens[index])
            for index in added
        ]
    )
    return tokenizer


def _listed_merges(merges: list[str]) -> list[tuple[str, str]]:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]


def _of_bytes(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    if (splitter := str(vocabulary.splitter)) not in _SPLITTERS:
        raise NotAsReleased(f"its tokenizer splits words in a way that Fovea does not know ({splitter})")
    merges = _listed_merges(vocabulary.merges or [])
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter == "llama-bpe"))
    pattern = _SPLITTERS[splitter]
    words = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    if splitter.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _of_pieces(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    if vocabulary.merges is None:
        # sentencepiece always joins the two neighbours that make the piece with the best score.
        pieces = (piece for piece, index in ids.items() if vocabulary.kinds[index] == TokenType.NORMAL)
        ranked = sorted(pieces, key=lambda piece: -vocabulary.scores[ids[piece]])
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
    else:
        merges = _listed_merges(vocabulary.merges)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.leading_space:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
