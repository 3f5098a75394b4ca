"""The models that are offered, on disk and in the catalogue, and what their names lead to."""

import os
from dataclasses import astuple

import numpy as np
import pytest
from safetensors.numpy import save

from fovea_vlm.engine.hub.catalogue import CATALOGUE, DEFAULT_MODEL
from fovea_vlm.engine.hub.model_files import local_files
from fovea_vlm.engine.hub.resolve import resolve
from fovea_vlm.errors import FoveaError
from workbench.hub_files import FILES, FIRST, gguf_of, put
from workbench.pack import ROOT


def test_folders_of_any_name_depth_or_drive_are_listed_and_load_offline(hub, root, tmp_path):
    drive = tmp_path / "second drive"
    names = {"my tunes/été 猫 v1.2": drive, "my tunes/été 猫 v1.2/checkpoint-500": drive, "Plain": root}
    for name, place in names.items():
        put(place / name)
    put(root / ".trash" / "old")
    (root / "linked").symlink_to(put(tmp_path / "elsewhere"))
    (root / "Plain" / "loop").symlink_to(root)
    (root / "dangling").symlink_to(tmp_path / "gone")
    roots = [tmp_path / "absent", root, drive]
    assert local_files(roots).models == ["linked", *names]
    for name, place in (names | {"linked": root}).items():
        assert resolve(name, roots) == resolve(name.replace("/", "\\"), roots) == resolve(place / name) == place / name
    assert hub.requests == 0


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "a/../../outside", "{outside}", "../..", "a/..b"])
def test_a_name_is_never_a_way_out_of_the_roots(hub, root, tmp_path, name):
    outside = put(tmp_path / "outside")
    (root / "a").mkdir(parents=True)
    with pytest.raises(FoveaError, match="neither a folder under"):
        resolve(name.format(outside=outside), [root])
    assert hub.requests == 0


def test_the_listing_tells_files_apart_and_reads_each_header_once(root, tmp_path, monkeypatch):
    encoder, t5 = (save({key: np.zeros(1)}) for key in ("model.layers.0.self_attn.q_norm.weight", "encoder.block.0"))
    put(root / "gguf", {"a.GGUF": gguf_of("gemma3", tmp_path), "config.json": b"{}", "broken.gguf": b"<html>"})
    put(root / "adapter", {"adapter_config.json": b"{}", "adapter_model.safetensors": encoder})
    put(root / "folder", FILES | {FIRST: encoder})
    put(tmp_path / "te", {"qwen.safetensors": encoder, "t5.safetensors": t5, "eyes.gguf": gguf_of("clip", tmp_path)})
    expected = ["folder", "gguf/a.GGUF", "text_encoders/qwen.safetensors"], ["text_encoders/eyes.gguf"], ["adapter"]
    assert astuple(local_files([root], [tmp_path / "te"])) == expected
    with monkeypatch.context() as closed:
        closed.setattr("builtins.open", lambda *_: pytest.fail("a file was read again"))
        assert astuple(local_files([root], [tmp_path / "te"])) == expected
    assert resolve(expected[0][2], [root], encoder_roots=[tmp_path / "te"]) == tmp_path / "te" / "qwen.safetensors"
    for name in ("../te/qwen.safetensors", "text_encoders/../any.gguf", str(tmp_path / "any.gguf")):
        with pytest.raises(FoveaError, match="There is no model"):
            resolve(name, [root], encoder_roots=[tmp_path / "te"])


def test_only_links_are_followed_up_in_search_of_loops(root, monkeypatch):
    """Resolving every folder and all its parents made 5,000 folders hold up each queued prompt for seconds."""
    for number in range(50):
        (root / "data" / str(number)).mkdir(parents=True)
    put(root / "model")
    with monkeypatch.context() as unresolved:
        unresolved.setattr(os.path, "realpath", lambda *_: pytest.fail("a plain folder was resolved"))
        assert local_files([root]).models == ["model"]


def test_a_large_tree_is_listed_once_for_a_prompt_and_a_small_one_always(root, monkeypatch):
    now = [0]
    monkeypatch.setattr("fovea_vlm.engine.hub.model_files.monotonic", lambda: now[0])
    monkeypatch.setattr("fovea_vlm.engine.hub.model_files._MANY_FOLDERS", 3)
    for name, seconds, listed in (("a", 0, "a"), ("b", 0, "ab"), ("c", 1, "ab"), ("d", 3, "abcd")):
        put(root / name)
        now[0] = seconds
        assert local_files([root]).models == list(listed)


def test_the_manual_lists_every_release_with_its_size():
    manual = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert DEFAULT_MODEL in [release.hub_id for release in CATALOGUE]
    assert not [release for release in CATALOGUE if f"`{release.hub_id}` | {release.gigabytes:g} " not in manual]
