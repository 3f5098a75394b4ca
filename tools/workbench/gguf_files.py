"""GGUF files, written by llama.cpp's own converter and quantiser and kept, since converting is slow."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from .checkpoints import tiny_checkpoint
from .llama_checkpoints import LLAMAS, tiny_llama
from .llama_cpp import pinned_llama_cpp
from .pack import WORK
from .tiny_drafters import head_tensors

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_RECIPE = 2  # raise it to have the files written again
_PROGRAMS = WORK / "llama.cpp-9222"
_SPLITTERS = {
    "qwen3_5": "qwen35",
    "qwen": "qwen2",
    "smolvlm": "smollm",
    "joycaption": "llama-bpe",
    "llama": "llama-bpe",
}


class Converted(NamedTuple):
    folder: Path  # what it was made from
    model: Path
    mmproj: Path


def tiny_ggufs(families: Iterable[str]) -> dict[str, Converted]:
    """Each family's tiny model in F32, in a folder of its own. Shared between tests: copy before changing."""
    made = {family: _converted(_home() / family, family) for family in families}
    with FileLock(_home() / "lock"), tempfile.TemporaryDirectory(dir=_home()) as scratch:
        missing = [family for family, files in made.items() if not files.model.exists()]
        jobs = []
        for family in missing:
            files = _converted(Path(scratch, family), family)
            _save_tiny(family, files.folder)
            released = _as_released(family, files.folder, Path(scratch, f"{family}-released"))
            splitter = next((name for start, name in _SPLITTERS.items() if family.startswith(start)), None)
            jobs.append((splitter, [released, "--outtype", "f32", "--outfile", files.model]))
            # The converter takes no SigLIP encoder from a LLaVA.
            if "vision_config" in json.loads((released / "config.json").read_bytes()) and family != "joycaption":
                jobs.append((None, [released, "--mmproj", "--outtype", "f32", "--outfile", files.mmproj]))
        _convert(jobs)
        for family in missing:
            Path(scratch, family).rename(_home() / family)
    return made


def trained_smolvlm() -> Converted:
    """In F16. Downloads SmolVLM-256M."""
    from fovea_vlm.engine.hub.resolve import resolve

    home = WORK / "gguf" / "SmolVLM"
    files = Converted(resolve(SMOLVLM), home / "SmolVLM-F16.gguf", home / "mmproj-SmolVLM-F16.gguf")
    home.parent.mkdir(exist_ok=True)
    with FileLock(f"{home}.lock"), tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        if not home.exists():
            (made := Path(scratch, "made")).mkdir()
            common = [files.folder, "--outtype", "f16", "--outfile"]
            _convert(
                [(None, [*common, made / files.model.name]), (None, [*common, made / files.mmproj.name, "--mmproj"])]
            )
            made.rename(home)
    return files


def quantised(model: Path, recipe: str) -> Path:
    """Beside the model, and so beside its mmproj."""
    target = model.with_name(f"{model.stem.rpartition('-')[0]}-{recipe}.gguf")
    with FileLock(model.with_name(".lock")):
        if not target.exists():
            run_program("llama-quantize", model, partial := target.with_suffix(".partial"), recipe, "2")
            partial.rename(target)
    return target


def rewritten(model: Path, target: Path, types: Sequence[str] = ("F32",)) -> Path:
    """A copy by the gguf package alone, whose matrices take these types in turn. It can write all but the K types."""
    reader, turns = gguf.GGUFReader(model), cycle(types)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        is_matrix = values.ndim > 1 and values.shape[-1] % 32 == 0
        kind = gguf.GGMLQuantizationType[
            "F32" if not is_matrix else types[0] if "_exps" in tensor.name else next(turns)
        ]
        writer.add_tensor(tensor.name, gguf.quantize(values, kind), raw_dtype=kind)
    return finished(writer, target)


def finished(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_program(name: str, *arguments: Path | str) -> None:
    with FileLock(f"{_PROGRAMS}.lock"):
        if not (program := shutil.which(name, path=_PROGRAMS / "bin")):
            if not shutil.which("micromamba"):
                pytest.skip(f"{name} comes from conda-forge, and micromamba is not installed")
            _run(["micromamba", "create", "-y", "-q", "-p", _PROGRAMS, "-c", "conda-forge", "llama.cpp=9222=cpu*"])
            program = str(_PROGRAMS / "bin" / name)
    _run([program, *arguments])


def _home() -> Path:
    home = tiny_checkpoint("qwen3").parent / f"gguf-{_RECIPE}"
    home.mkdir(exist_ok=True)
    return home


def _converted(home: Path, family: str) -> Converted:
    return Converted(home / "folder", home / f"{family}-F32.gguf", home / f"mmproj-{family}-F32.gguf")


def _convert(jobs: list[Any]) -> None:
    if jobs:
        driver = Path(__file__).with_name("convert_to_gguf.py")
        _run([sys.executable, driver, pinned_llama_cpp(), json.dumps(jobs, default=os.fspath)])


def _run(command: list[Any]) -> None:
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-4000:]}")


def _save_tiny(family: str, folder: Path) -> None:
    """As `tiny_checkpoint`, but with the layer patterns of the releases, which GGUF takes for granted."""
    from .checkpoints import architectures, build, processors, shrink, templates, vocabulary

    if family in LLAMAS:
        shutil.copytree(tiny_llama(family), folder)
        return
    release = architectures.RELEASE_OF_FAMILY[family]
    config = shrink.with_cheap_images(shrink.smaller(architectures.RELEASES[release], encoder_heads=4))
    tokenizer = vocabulary.stand_in_tokenizer(config["model_type"], build.SMALL_VOCABULARY)
    if family.endswith("_vl") and family.startswith("qwen2"):
        config["vision_config"]["depth"] = 3  # the converter numbers the merger's layers as if they were blocks
    if family.startswith("gemma3"):
        kinds = [architectures.SLIDING] * 5 + [architectures.FULL]
        shrink.decoder_of(config).update(num_hidden_layers=6, layer_types=kinds)
        tokenizer = _from_sentencepiece(tokenizer, folder)
    build.assemble(config, tokenizer, -(-len(tokenizer) // 128) * 128).save_pretrained(folder)
    processors.processor_for(config, tokenizer, templates.chat_template(release)).save_pretrained(folder)


def _from_sentencepiece(tokenizer: Any, folder: Path) -> Any:
    """Gemma 3 is released with a sentencepiece model. This writes one, and has transformers read it."""
    from sentencepiece import sentencepiece_model_pb2 as messages

    model = messages.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.name, model.normalizer_spec.add_dummy_prefix = "identity", False
    model.normalizer_spec.remove_extra_whitespaces = False
    kinds = {"<pad>": 3, "<eos>": 3, "<bos>": 3, "<unk>": 2}
    for index, piece in enumerate(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))):
        kind = 4 if index in tokenizer.added_tokens_decoder else 6 if piece.startswith("<0x") else 1
        model.pieces.add(piece=piece, score=-index, type=kinds.get(piece, kind))
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    read = type(tokenizer).from_pretrained(folder, add_bos_token=True)
    read.add_tokens(list(tokenizer.added_tokens_decoder.values()), special_tokens=True)
    return read


def _as_released(family: str, folder: Path, copy: Path) -> Path:
    """transformers 5 saves a few tensors differently from the releases, which are what the converter knows."""
    shutil.copytree(folder, copy)
    state = load_file(folder / "model.safetensors")
    for key in list(state):
        if family == "qwen3_vl_moe" and ".experts." in key:
            state[key] = state[key].mT.contiguous()
        if family == "gemma3" and "vision_tower." in key and "vision_model." not in key:
            state[key.replace("vision_tower.", "vision_tower.vision_model.")] = state.pop(key)
    if family.startswith("qwen3_5"):
        state |= head_tensors(state)
    if family == "smolvlm":
        config = json.loads((folder / "config.json").read_bytes())
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        (copy / "config.json").write_text(json.dumps(config))
    save_file(state, copy / "model.safetensors", {"format": "pt"})
    return copy
