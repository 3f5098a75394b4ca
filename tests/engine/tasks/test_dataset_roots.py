import os
import random
from pathlib import Path

import pytest
import yaml

from fovea_vlm.engine.tasks.dataset_roots import find_folder
from fovea_vlm.errors import FoveaError

CONFIG = Path("ComfyUI", "extra_model_paths.yaml")


@pytest.fixture
def roots(tmp_path):
    for folder in ("input/set/sub", "input/été #2", "output/other", "input_old/set", "private/set"):
        (tmp_path / folder).mkdir(parents=True)
    for link, target in {"out": "private", "in": "output/other", "loop": "input/loop", "up": "."}.items():
        (tmp_path / "input" / link).symlink_to(tmp_path / target)
    (tmp_path / "input" / "knot").symlink_to("loop/../out")
    return [tmp_path / "input", tmp_path / "output"]


def test_whatever_is_typed_gives_a_folder_in_the_roots_or_a_message(tmp_path, roots):
    names = ["input", "output", "input_old", "private", "set", "sub", "other", "été #2", "out", "in", "loop", "knot"]
    odd = ["up", "..", "..", ".", "", "~", "C:", "\0", "\ud83d", "%2e%2e", "x" * 300, " ", "\n"]
    chance, found = random.Random(14), set()
    for _ in range(3000):
        parts = chance.choices(names * 2 + odd, k=chance.randint(1, 4))
        typed = chance.choice(["", "", "", f"{tmp_path}/", "/"]) + chance.choice("/\\").join(parts)
        try:
            folder = find_folder(chance.choice(["{}", '"{}"', " {}\r\n", "\u202a'{}'"]).format(typed), roots, CONFIG)
        except FoveaError as error:
            assert "\0" not in str(error) and str(error).encode()
            continue
        assert folder.is_dir() and folder == folder.resolve(strict=True), typed
        assert any(folder.is_relative_to(root) for root in roots), typed
        found.add(folder.relative_to(tmp_path).as_posix())
    assert found >= {"input", "input/set", "input/été #2", "output", "output/other"}


@pytest.mark.parametrize(
    ("typed", "words"), [("loop", "back at itself"), ("knot", "back at itself"), ("a\0b", "invisible character")]
)
def test_a_link_loop_and_a_nul_get_a_message(roots, typed, words):
    if typed == "knot" and os.name == "nt":
        pytest.skip("Windows takes .. out of a link's target before it follows the link")
    with pytest.raises(FoveaError, match=words):
        find_folder(typed, roots, CONFIG)


def test_the_advice_for_other_drives_pastes_as_it_is(tmp_path, roots):
    folders = {
        '"D:\\sets\\#2"': "D:/sets/#2",
        "E:\\it's: {é} 😀": "E:/it's: {é} 😀",
        "out": f"{tmp_path.as_posix()}/private",
    }
    config = "comfyui:\n    base_path: elsewhere\n"
    for typed in folders:
        with pytest.raises(FoveaError) as refusal:
            find_folder(typed, roots, CONFIG)
        advice, line = str(refusal.value).splitlines()
        assert os.fspath(CONFIG) in advice
        config += line + "\n"
    _, *added = yaml.safe_load(config).values()
    assert added == [{"datasets": folder} for folder in folders.values()]
    assert find_folder("out", [*roots, Path(added[-1]["datasets"])], CONFIG) == tmp_path / "private"
