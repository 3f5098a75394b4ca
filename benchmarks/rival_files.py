"""The files that every engine of the `rivals` group gets: one random checkpoint, its GGUFs, and JPEG files.

Each is made once, under a lock, so one process can prepare them while another starts to use them.
"""

import gc
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from filelock import FileLock
from PIL import Image
from transformers import Qwen2Tokenizer

from workbench.checkpoints.architectures import RELEASES, Config
from workbench.checkpoints.build import assemble
from workbench.checkpoints.processors import processor_for
from workbench.checkpoints.templates import chat_template
from workbench.comfyui import pinned_comfyui
from workbench.llama_cpp import pinned_llama_cpp
from workbench.llama_server import llama_program, with_cuda_libraries
from workbench.parity import noise

RELEASE = "Qwen3-VL-8B"
PROMPT = "Describe this picture in detail, as a caption for a data set."
CHECKED_IMAGES = 3
LIKELY_WORDS = 50  # of about 20,000: room for the error of 4-bit weights, and none for other weights
_NEEDED_BYTES = 40 * 2**30


def roomy_folder() -> Path:
    """In shared memory if it fits there, which spares a small disk."""
    folders = [Path(root, "fovea-rivals") for root in ("/dev/shm", tempfile.gettempdir()) if Path(root).is_dir()]
    begun = [folder for folder in folders if folder.exists()]
    for folder in begun or [folder for folder in folders if shutil.disk_usage(folder.parent).free > _NEEDED_BYTES]:
        return folder
    raise OSError(f"The rivals' files need {_NEEDED_BYTES >> 30} GiB. Set TMPDIR to a folder with that much room.")


@dataclass(frozen=True)
class Workload:
    home: Path = field(default_factory=roomy_folder)
    config: Config = field(default_factory=lambda: RELEASES[RELEASE])
    side: int = 1024
    caption_tokens: int = 256
    folder_images: int = 128
    folder_tokens: int = 128

    def prepare(self) -> None:
        self.images("warm-up")
        self.images("folder")
        self.gguf("F16")
        self.gguf("Q4_K_M")

    def images(self, name: str) -> list[Path]:
        """Three sets with no image in common: "single" for one call each, "folder", and its "warm-up"."""
        sets = {"single": (0, 32), "warm-up": (100, self.folder_images // 2 + 1), "folder": (1000, self.folder_images)}
        first, count = sets[name]

        def write(folder: Path) -> None:
            folder.mkdir()
            for seed in range(first, first + count):
                noise(self.side, self.side, seed).save(folder / f"{seed:04}.jpg", quality=92)

        return sorted(_made_once(self.home / name, write).iterdir())

    def checkpoint(self) -> Path:
        """Its weights are one file, which is also a text encoder as ComfyUI reads them."""

        def write(folder: Path) -> None:
            self._write_checkpoint(folder)
            gc.collect()
            torch.cuda.empty_cache()

        return _made_once(self.home / RELEASE, write)

    def expected(self) -> dict[str, Any]:
        """From transformers' forward: `prompt_tokens`, and the likeliest `first_words` for the first images."""
        return dict(json.loads((self.checkpoint() / "expected.json").read_text(encoding="utf-8")))

    def gguf(self, kind: str) -> tuple[Path, Path]:
        """The model as llama.cpp's own tools write it, in F16 or one of llama-quantize's types, and its mmproj."""
        model, mmproj = (self.home / "gguf" / name for name in (f"{RELEASE}-{kind}.gguf", f"mmproj-{RELEASE}-F16.gguf"))
        if kind != "F16":
            quantise, (source, _) = llama_program("llama-quantize"), self.gguf("F16")
            return _made_once(model, lambda file: _call(quantise, source, file, kind)), mmproj
        convert = sys.executable, pinned_llama_cpp() / "convert_hf_to_gguf.py", self.checkpoint(), "--outtype", "f16"
        with ThreadPoolExecutor() as pool:
            vision = pool.submit(_made_once, mmproj, lambda file: _call(*convert, "--mmproj", "--outfile", file))
            return _made_once(model, lambda file: _call(*convert, "--outfile", file)), vision.result()

    @torch.no_grad()
    def _write_checkpoint(self, folder: Path) -> None:
        # The real vocabulary: core has it built in, and the converter refuses one that it does not know.
        vocabulary = pinned_comfyui() / "comfy" / "text_encoders" / "qwen25_tokenizer"
        tokenizer = Qwen2Tokenizer.from_pretrained(vocabulary)
        processor = processor_for(self.config, tokenizer, chat_template(RELEASE))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = assemble(self.config, tokenizer, self.config["text_config"]["vocab_size"], device)
        # Only whole words are likely, so that the words of any engine's answer count its tokens.
        likelihood = torch.full_like(model.lm_head.weight[:, :1], 0.1)
        likelihood[[token for piece, token in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]+", piece)]] = 1
        model.lm_head.weight *= likelihood
        first_words = []
        for file in self.images("single")[:CHECKED_IMAGES]:
            content = [{"type": "image", "image": Image.open(file)}, {"type": "text", "text": PROMPT}]
            options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
            inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options).to(device)
            likeliest = model(**inputs, logits_to_keep=1).logits[0, -1].topk(LIKELY_WORDS).indices
            first_words.append([tokenizer.decode([token]).strip() for token in likeliest.tolist()])
        model.save_pretrained(folder, max_shard_size="100GB")
        processor.save_pretrained(folder)
        expected = {"prompt_tokens": inputs["input_ids"].shape[1], "first_words": first_words}
        (folder / "expected.json").write_text(json.dumps(expected), encoding="utf-8")


def gguf_files(kind: str = "Q4_K_M") -> tuple[Path, Path]:
    """The full-size random Qwen3-VL-8B as a GGUF file, and its mmproj."""
    return Workload().gguf(kind)


def _made_once(path: Path, write: Callable[[Path], None]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            started, partial = perf_counter(), Path(f"{path}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(path)
            print(f"Wrote {path} in {perf_counter() - started:.0f} s", flush=True)
    return path


def _call(*command: Path | str) -> None:
    done = subprocess.run(command, env=with_cuda_libraries(), capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
