"""Whatever is typed as a folder means that folder, or gets a message."""

import os
from pathlib import Path
from random import Random

import pytest
from huggingface_hub import constants

from fovea_vlm.engine.hub import resolve as hub
from fovea_vlm.engine.tasks.dataset_files import IMAGES, Dataset
from fovea_vlm.engine.tasks.dataset_roots import find_folder
from fovea_vlm.errors import FoveaError

NAMES = ["cats", "my set", "été", "猫 #2", "v1.2", "it's", "[a]", "100%", "{x}"]
ODD = ["..", "..", ".", "", "~", "~\0", "C:", "\0", "\ud83d", "x" * 300, " ", "*", "a:b", "a.gguf", "outside", "loop"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    def download(name, *_):
        raise FoveaError(f"{name} would be downloaded.")

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "download_gguf", download)
    monkeypatch.setattr(hub, "flaw", lambda folder: None if os.path.exists(folder / "config.json") else "it is empty")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for folder in (tmp_path / "outside", *(tmp_path / "root" / outer / inner for outer in NAMES for inner in NAMES)):
        folder.mkdir(parents=True)
        (folder / "config.json").touch()
    return tmp_path / "root"


def anything(random):
    return random.choice("/\\").join(random.choices(NAMES + ODD, k=random.randint(1, 4)))


def test_every_spelling_of_a_folder_finds_it(root):
    random = Random(0)
    for _ in range(300):
        outer, inner = random.choices(NAMES, k=2)
        steps = [*random.choice([[], ["."], [str(root)]]), outer, *random.choice([[], [""], [inner, ".."]]), inner]
        spelt = random.choice("/\\").join([*steps, *random.choice([[], [""]])])
        typed = random.choice(["{}", '"{}"', "'{}'", " {}\r\n", "\u202a{}\u202c", '\ufeff"{}"\xa0']).format(spelt)
        assert hub.resolve(typed, [root]) == hub.find("lora", typed, [root]) == root / outer / inner, typed
        assert find_folder(typed, [root], Path("config.yaml")) == root / outer / inner, typed


@pytest.mark.parametrize("confined", [True, False], ids=["in ComfyUI", "on the command line"])
def test_any_name_gives_a_model_or_a_message(root, monkeypatch, confined):
    (root / "loop").symlink_to(root / "loop")
    monkeypatch.chdir(root)
    random, found, refused = Random(1), 0, 0
    for _ in range(1000):
        typed = anything(random)
        try:
            folder = hub.resolve(typed, [root] if confined else [])
        except FoveaError as error:
            assert "\0" not in str(error) and str(error).encode(), typed
            refused += 1
        else:
            assert (folder / "config.json").exists() and (folder.resolve().is_relative_to(root) or not confined), typed
            found += 1
    assert found > 10 and refused > 500


def test_a_files_name_from_the_page_never_leads_out_of_its_dataset(root):
    (root / "loop").symlink_to(root.parent / "outside")
    dataset, random, inside = Dataset(root), Random(2), 0
    for _ in range(1000):
        name = random.choice(["", "", "/", f"{root.parent}/"]) + anything(random).replace("\ud83d", "") + "/a.png"
        try:
            path = dataset.path(name, IMAGES)
        except FoveaError:
            continue
        assert Path(os.path.realpath(path)).is_relative_to(root), name
        inside += 1
    assert inside > 100
