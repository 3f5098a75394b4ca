"""Gather into .fovea/offline/ what an offline Linux x86-64 machine with PyTorch lacks for tests and benchmarks."""

import argparse
import fnmatch
import shutil
import tarfile
import tempfile
from pathlib import Path

from workbench.comfyui import pinned_comfyui
from workbench.environment import pip, python_with
from workbench.llama_cpp import pinned_llama_cpp
from workbench.offline import BUNDLE, COMFYUI_ARCHIVE, CONVERTER_ARCHIVE, packages_archive

# Fetched without their dependencies, in the versions that the checks use.
BINARY = """
    av llguidance sageattention comfy-aimdo blake3 simpleeval torchsde trampoline SQLAlchemy alembic Mako
    pydantic pydantic-core pydantic-settings annotated-types typing-inspection typing-extensions python-dotenv
    gguf bitsandbytes
"""
PURE = "comfy-kitchen"  # its CUDA build is large, and Fovea uses none of it
UNUSED_IN_PACKAGES = [
    *("bin", "*.pyi", "*.pyx", "*.pxd", "*/testing", "*/tests"),
    "bitsandbytes/*.so",
]
UNUSED_IN_COMFYUI = [
    *("blueprints", "comfy_api_nodes", "models", "tests", "tests-unit", "openapi.yaml", "*/__pycache__"),
    "comfy/text_encoders/*_tokenizer",  # vocabularies, which are read only with their models
]
USED_AFTER_ALL = ["*/libbitsandbytes_cuda130.so", "*/libbitsandbytes_cpu.so", "*/qwen25_tokenizer"]
CONVERTER = ["convert_hf_to_gguf.py", "conversion", "gguf-py/gguf"]
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 24, 27, 28, 31, 34)]


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def compress(folder: Path, archive: Path, unused: list[str], entries: list[str] | None = None) -> None:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if matches(member.name, unused) and not matches(member.name, USED_AFTER_ALL) else member

    with tarfile.open(archive, "w:xz") as opened:
        for entry in entries or sorted(path.name for path in folder.iterdir()):
            opened.add(folder / entry, entry, filter=wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that machine's Python")
    version = parser.parse_args().python_version
    python = python_with("checks")
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        pins, packages = Path(scratch, "pins.txt"), Path(scratch, "packages")
        pins.write_text(pip(python, "list", "--format=freeze"))
        install = ["install", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={version}"]
        install += ["--constraint", str(pins), "--target", str(packages)]
        pip(python, *install, *PLATFORMS, "--platform=manylinux2014_x86_64", *BINARY.split())
        pip(python, *install, "--platform=any", PURE)
        compress(packages, packages_archive(version), UNUSED_IN_PACKAGES)
    compress(pinned_comfyui(python), COMFYUI_ARCHIVE, UNUSED_IN_COMFYUI)
    compress(pinned_llama_cpp(python), CONVERTER_ARCHIVE, ["*/__pycache__"], CONVERTER)
    print(f"{BUNDLE}: {sum(file.stat().st_size for file in BUNDLE.iterdir()) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
