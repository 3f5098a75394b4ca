"""A small JPEG of a dataset's image or video, as the model sees it."""

import os
from io import BytesIO
from pathlib import Path

from ...errors import FoveaError
from ..media.images import as_rgb
from ..media.video import sample
from .dataset_files import IMAGES, VIDEOS, Dataset, is_video


def thumbnail(dataset: Dataset, file: str, side: int) -> bytes:
    path = _path(dataset, file)
    image = sample(path, 1, 2 * side**2).frames[0] if is_video(file) else as_rgb(path, side**2)
    image.thumbnail((side, side))
    image.save(jpeg := BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()


def stamp(dataset: Dataset, file: str) -> str:
    """Changes with the file, so that a browser may keep its thumbnail until then."""
    about = _path(dataset, file).stat()
    return f"{about.st_mtime_ns}-{about.st_size}"


def _path(dataset: Dataset, file: str) -> Path:
    path = dataset.path(file, IMAGES | VIDEOS)
    dataset.check_link(file)
    if not os.path.isfile(path):
        raise FoveaError(f"There is no file {file} in {dataset.root}.")
    return path
