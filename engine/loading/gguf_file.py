"""A GGUF model, with its mmproj if it has one."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from ..families.blueprint import Contents, NotAsReleased
from ..families.gguf_names import renamed
from ..hub.gguf_header import ARCHITECTURE, Header
from ..hub.model_files import refuse_foreign_gguf
from ..hub.model_folders import stamp
from . import tokenizer
from .gguf_tensors import DENSE, GgufTensors, read_whole, stored_bytes, type_name
from .mmproj import Pair, pair
from .rebuilt import Rebuilt, explained
from .source import Architecture, Quantisation, Quantised, Tensors

_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"
_MOST_LAYERS = 512


class _Model(NamedTuple):
    rebuilt: Rebuilt
    architecture: Architecture
    tensors: Tensors
    head: Tensors


@dataclass
class GgufFile:
    path: Path
    mmproj: Path | None = None  # None looks for one

    @property
    def architecture(self) -> Architecture:
        return self._model.architecture

    def stamp(self) -> Hashable:
        mmproj = self._pair.mmproj
        return stamp(self.path), mmproj and (mmproj.resolve(), stamp(mmproj))

    def processor(self) -> Any:
        with explained(self.path):
            return self._model.rebuilt.processor()

    def generation_config(self) -> Any:
        metadata = self._header.metadata
        stated = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        with explained(self.path):
            settings = {name: round(value, 6) for name, value in stated.items() if value is not None}
            suppressed = metadata.get("tokenizer.ggml.suppress_tokens")
            return self._model.rebuilt.generation_config(suppress_tokens=suppressed, **settings)

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        yield self._model.tensors

    @contextmanager
    def head(self) -> Iterator[Tensors]:
        yield self._model.head

    @cached_property
    def _header(self) -> Header:
        header = read_whole(self.path)
        refuse_foreign_gguf(str(self.path), str(header.metadata.get(ARCHITECTURE, "")))
        return header

    @cached_property
    def _pair(self) -> Pair:
        with explained(self.path):
            return pair(self.path, self._header, self.mmproj)

    @cached_property
    def _model(self) -> _Model:
        with explained(self.path):
            return self._rebuild()

    def _rebuild(self) -> _Model:
        blueprint, mmproj, note = self._pair
        metadata, vision = self._header.metadata, read_whole(mmproj) if mmproj else Header({}, {})
        places = self._header.tensors | vision.tensors
        files = GgufTensors(places)
        stated = {key.removeprefix(f"{metadata[ARCHITECTURE]}."): value for key, value in metadata.items()}
        entries = renamed({key: place.shape for key, place in places.items()}, blueprint.gguf_names)
        contents = Contents(entries, files.read, vision.metadata | stated)
        blueprint.undo_conversion(contents)
        layers = stated["block_count"] - stated.get("nextn_predict_layers", 0)
        if (found := len(contents.numbers("layers"))) != layers or layers > _MOST_LAYERS:
            raise NotAsReleased(f"it holds {found} layers, and says that it has {layers}")

        vocabulary, template = tokenizer.from_gguf(metadata), metadata.get("tokenizer.chat_template")
        ids = {role: metadata.get(f"tokenizer.ggml.{key}_token_id") for role, key in _ROLES.items()}
        rebuilt = Rebuilt(
            blueprint,
            contents,
            tokenizer.build(vocabulary, blueprint.named_tokens.values() if mmproj else (), template or ""),
            roles={role: vocabulary.tokens[index] for role, index in ids.items() if index is not None},
            template=template,
            starts_texts=bool(metadata.get("tokenizer.ggml.add_bos_token", vocabulary.splitter in (None, "llama-bpe"))),
        )
        if unplaced := [entry.keys[0] for name, entry in entries.items() if name not in rebuilt.places]:
            raise NotAsReleased(f"Fovea does not know what {len(unplaced)} of its tensors do, such as {unplaced[0]}")
        tensors = {
            rebuilt.places[name][0]: files.lazy(entry, rebuilt.places[name][1]) for name, entry in entries.items()
        }
        architecture = replace(rebuilt.architecture, notes=(*filter(None, [note]), *rebuilt.architecture.notes))
        sizes = {name: item.nbytes for name, item in tensors.items() if isinstance(item, Quantised)}
        if not {type_name(place) for place in self._header.tensors.values()} <= DENSE.keys():
            quantisation = Quantisation(self._label(), lambda _: sizes, notes=_conversions(files, contents))
            architecture = replace(architecture, quantisation=quantisation)
        head = {name: files.lazy(entry, torch.Size(entry.shape)) for name, entry in contents.head.items()}
        return _Model(rebuilt, architecture, tensors, head)

    def _label(self) -> str:
        """The quantiser's recipe, or else the type of the largest tensor."""
        with suppress(KeyError, ValueError):
            return gguf.LlamaFileType(self._header.metadata["general.file_type"]).name.removeprefix("MOSTLY_")
        return type_name(max(self._header.tensors.values(), key=stored_bytes))


def _conversions(files: GgufTensors, contents: Contents) -> tuple[str, ...]:
    entries = contents.entries.values()
    counts = Counter((" with ".join(sorted(files.types(entry))), files.converted_to(entry)) for entry in entries)
    return tuple(
        f"Fovea has no kernel for {kind}, so {count} of the file's matrices were rounded again, to int{bits}."
        for (kind, bits), count in counts.items()
        if bits
    )
