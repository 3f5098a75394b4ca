"""The inputs that name a dataset, and the folder that they mean."""

from pathlib import Path

from comfy_api.latest import io

from ..engine.tasks.dataset_files import Dataset
from ..engine.tasks.dataset_roots import find_folder
from .comfy_internals import dataset_roots, extra_paths_file
from .inputs import text_of


def folder_input() -> io.Input:
    return io.String.Input("folder", default="", tooltip="A folder in ComfyUI's input, output or datasets folders.")


def extension_input(optional: bool = False, advanced: bool | None = None) -> io.Input:
    tooltip = "How the names of caption files end, such as .txt or .caption."
    return io.String.Input("extension", default=".txt", optional=optional, advanced=advanced, tooltip=tooltip)


def dataset_folder(typed: object) -> Path:
    return find_folder(text_of("folder", typed), dataset_roots(), extra_paths_file())


def open_dataset(folder: object, extension: object, recursive: bool) -> Dataset:
    return Dataset(dataset_folder(folder), text_of("extension", extension), recursive, dataset_roots())
