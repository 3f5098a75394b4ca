"""Files that pass for a model until it is loaded, for the tests of downloading and listing."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save

from .gguf_files import finished

ID = "maker/model"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
MEGABYTE = 2**20


def model_files(seed: int = 0) -> dict[str, bytes]:
    random = np.random.default_rng(seed)
    return {
        "config.json": b'{"vision_config": {}}',
        "tokenizer.json": b"{}",
        "preprocessor_config.json": b"{}",
        "chat_template.jinja": b"",
        "model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
        FIRST: save({"a": random.random(1000)}),
        SECOND: save({"b": random.random(3 * MEGABYTE // 8)}),
    }


FILES = model_files()


def put(folder: Path, files: dict[str, bytes] = FILES) -> Path:
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def gguf_of(architecture: str, tmp_path: Path) -> bytes:
    writer = gguf.GGUFWriter(tmp_path / "any.gguf", architecture)
    writer.add_tensor("weight", np.arange(MEGABYTE // 4, dtype=np.float32))
    return finished(writer, tmp_path / "any.gguf").read_bytes()
