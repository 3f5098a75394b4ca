import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache
from safetensors.numpy import save

from fovea_vlm.engine.hub.catalogue import CATALOGUE, DEFAULT_MODEL
from fovea_vlm.engine.hub.model_folders import flaw, local_models
from fovea_vlm.engine.hub.resolve import resolve
from fovea_vlm.errors import FoveaError
from workbench.mock_hub import mock_hub
from workbench.pack import ROOT

ID = "maker/model"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
MEGABYTE = 2**20


def model_files(seed=0):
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


def put(folder, files=FILES):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def without(*names):
    return {name: content for name, content in FILES.items() if name not in names}


class Cancel(BaseException):
    pass


def cancel_halfway(done, total):
    if done > total / 2:
        raise Cancel


@pytest.fixture
def root(tmp_path):
    return tmp_path / "LLM"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_nobody")
        server.publish(ID, FILES)
        yield server


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_only_the_needed_files_are_fetched_and_only_once(hub, root, lists_sizes):
    clutter = ["pytorch_model.bin", "modeling.py", "onnx/config.json", "consolidated.safetensors", "../escape.json"]
    hub.publish(ID, FILES | dict.fromkeys(clutter, b"x"))
    hub.lists_sizes = lists_sizes
    seen = []
    folder = resolve(ID, [root], progress=lambda *numbers: seen.append((*numbers, threading.current_thread())))
    assert (folder, content(folder)) == (root / ID, FILES)
    assert {name for name, _ in hub.fetched} <= set(FILES)
    done, totals, threads = zip(*seen, strict=True)
    assert list(done) == sorted(done) and len(set(done)) > 10
    assert set(totals) == {done[-1]} == {sum(map(len, FILES.values()))}
    assert set(threads) == {threading.current_thread()}
    hub.requests = 0
    for spelling in (ID, f' "{ID}" ', f"https://huggingface.co/{ID}/tree/main", f"huggingface.co/{ID}?library=x"):
        assert resolve(spelling, [root]) == folder
    assert (hub.requests, local_models([root])) == (0, [ID])


def test_without_roots_the_hubs_cache_is_filled_and_then_serves_roots_too(hub, root):
    with pytest.raises(Cancel):
        resolve(ID, progress=cancel_halfway)
    folder = resolve(ID)
    assert content(folder) == FILES and hub.fetched[-1][1] > MEGABYTE
    assert try_to_load_from_cache(ID, SECOND, constants.HF_HUB_CACHE) == str(folder / SECOND)
    hub.requests = 0
    assert (resolve(ID), resolve(ID, [root]), hub.requests) == (folder, folder, 0)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cancelled_download_resumes_its_own_revision(hub, root, honours_ranges):
    with pytest.raises(Cancel):
        resolve(ID, [root], progress=cancel_halfway)
    assert flaw(root / ID) and not local_models([root])
    hub.publish(ID, model_files(seed=1))
    hub.fetched.clear()
    hub.honours_ranges = honours_ranges
    assert content(resolve(ID, [root])) == FILES
    [(name, start)] = [fetch for fetch in hub.fetched if fetch[0].endswith(".safetensors")]
    assert name == SECOND and (start > MEGABYTE) == honours_ranges


def test_a_download_cut_off_halfway_is_no_model_and_resumes(hub, root):
    hub.hangs_up_at = MEGABYTE
    for _ in range(2):
        with pytest.raises(FoveaError, match=r"cannot be reached.*resumes"):
            resolve(ID, [root])
    hub.hangs_up_at = None
    assert content(resolve(ID, [root])) == FILES
    assert hub.fetched[-1] == (SECOND, MEGABYTE)


def test_a_connection_that_keeps_dropping_gets_there(hub, root):
    hub.bytes_per_connection = MEGABYTE // 2
    assert content(resolve(ID, [root])) == FILES


def test_a_proxy_that_drops_and_cannot_resume_is_given_up_on(hub, root):
    hub.hangs_up_at, hub.honours_ranges = MEGABYTE, False
    with pytest.raises(FoveaError, match="cannot be reached"):
        resolve(ID, [root])


def test_damaged_bytes_are_discarded(hub, root):
    hub.garbles = True
    with pytest.raises(FoveaError, match="damaged"):
        resolve(ID, [root])
    hub.garbles = False
    assert content(resolve(ID, [root])) == FILES


def test_two_programs_share_one_download(hub, root):
    with ThreadPoolExecutor(2) as pool:
        assert [content(folder) for folder in pool.map(lambda _: resolve(ID, [root]), range(2))] == [FILES] * 2
    assert hub.fetched.count((SECOND, 0)) == 1


@pytest.mark.parametrize("own", [{FIRST: save({"a": np.ones(1000)}, {"tuned": "yes"})}, {"chat_template.jinja": b"x"}])
def test_a_download_never_replaces_the_users_files(hub, root, own):
    hub.publish(DEFAULT_MODEL, FILES)
    files = without("preprocessor_config.json") | own
    folder = put(root / DEFAULT_MODEL, files)
    with pytest.raises(FoveaError, match=rf"preprocessor_config.json is missing. Its {next(iter(own))} is not"):
        resolve(DEFAULT_MODEL, [root])
    assert content(folder) == files and local_models([root]) == [DEFAULT_MODEL]


def test_a_refused_model_costs_only_its_config(hub, root):
    def refuse(folder):
        raise FoveaError((folder / "config.json").read_text())

    with pytest.raises(FoveaError, match="vision_config"):
        resolve(ID, [root], check=refuse)
    assert hub.fetched == [("config.json", 0)] and not root.exists()


def test_a_full_disk_is_said_before_the_weights(hub, root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MEGABYTE))
    with pytest.raises(FoveaError, match="GB are free"):
        resolve(ID, [root])
    assert (FIRST, 0) not in hub.fetched


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_gated_model_names_its_licence_and_opens_with_a_token(hub, root, monkeypatch, lists_sizes):
    hub.token, hub.lists_sizes = "hf_welcome", lists_sizes
    with pytest.raises(FoveaError, match=f"licence at https://huggingface.co/{ID}.*hf auth login.*HF_TOKEN"):
        resolve(ID, [root])
    monkeypatch.setenv("HF_TOKEN", "hf_welcome")
    assert content(resolve(ID, [root])) == FILES


def test_missing_refused_offline_and_unreachable(hub, root, monkeypatch):
    with pytest.raises(FoveaError, match=r"no model maker/typo.*spelling"):
        resolve("maker/typo", [root])
    hub.status = 503
    with pytest.raises(FoveaError, match=r"503.*later"):
        resolve(ID, [root])
    hub.shutdown()
    hub.server_close()
    with pytest.raises(FoveaError, match="cannot be reached"):
        resolve(ID, [root])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FoveaError, match="HF_HUB_OFFLINE"):
        resolve(ID, [root])
    assert not root.exists()


NO_WEIGHTS = without(FIRST, SECOND, "model.safetensors.index.json")
UNUSABLE = [
    (NO_WEIGHTS | {"pytorch_model.bin": b"x"}, "pickle"),
    (NO_WEIGHTS | {"model-Q4.gguf": b"x"}, "GGUF"),
    ({"model-Q4.gguf": b"x"}, "GGUF"),
    ({"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}, "LoRA"),
    (without("model.safetensors.index.json"), "index.json"),
    (without(SECOND), SECOND),
    (without("config.json"), "config.json"),
    (without("tokenizer.json"), "tokenizer.json"),
    (without("preprocessor_config.json"), "preprocessor_config.json"),
    (FILES | {"model.safetensors.index.json": b"<html>"}, "index"),
    (FILES | {"model.safetensors.index.json": b'{"weight_map": {"a": "../a.bin"}}'}, "index"),
]


@pytest.mark.parametrize(("files", "reason"), UNUSABLE)
def test_an_unusable_repository_says_why(hub, root, files, reason):
    hub.publish(ID, files)
    with pytest.raises(FoveaError, match=reason):
        resolve(ID, [root])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        *UNUSABLE,
        (FILES | {SECOND: FILES[SECOND][:-1]}, "truncated"),
        (FILES | {SECOND: b"version https://git-lfs.github.com/spec/v1\n"}, "truncated"),
        (FILES | {"config.json": b"{"}, "config.json"),
    ],
)
def test_the_users_own_partial_folder_is_explained_and_never_written_to(hub, root, files, reason):
    folder = put(root / ID, files)
    with pytest.raises(FoveaError, match=reason):
        resolve(ID, [root])
    assert (hub.requests, content(folder)) == (0, files)


def test_a_catalogue_model_that_another_tool_left_partial_is_completed(hub, root, tmp_path):
    hub.publish(DEFAULT_MODEL, FILES)
    folder = put(root / DEFAULT_MODEL, FILES | {SECOND: FILES[SECOND][:5000]})
    assert resolve(DEFAULT_MODEL, [tmp_path / "first", root]) == folder
    assert content(folder) == FILES and (FIRST, 0) not in hub.fetched


def test_a_clone_of_a_catalogue_model_is_not_downloaded_again(hub, root):
    folder = put(root / DEFAULT_MODEL.partition("/")[2])
    assert (resolve(DEFAULT_MODEL, [root]), hub.requests) == (folder, 0)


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
    assert local_models(roots) == ["linked", *names]
    for name, place in (names | {"linked": root}).items():
        assert resolve(name, roots) == resolve(name.replace("/", "\\"), roots) == resolve(place / name) == place / name
    assert hub.requests == 0


@pytest.mark.parametrize(
    "name", ["../outside", "..\\outside", "a/../../outside", "{outside}", "../..", "a/..b", "a\0/b"]
)
def test_a_name_is_never_a_way_out_of_the_roots(hub, root, tmp_path, name):
    outside = put(tmp_path / "outside")
    (root / "a").mkdir(parents=True)
    with pytest.raises(FoveaError, match="neither a folder under"):
        resolve(name.format(outside=outside), [root])
    assert hub.requests == 0


def test_the_manual_lists_every_release_with_its_size():
    manual = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert DEFAULT_MODEL in [release.hub_id for release in CATALOGUE]
    assert not [release for release in CATALOGUE if f"`{release.hub_id}` | {release.gigabytes:g} " not in manual]


@pytest.mark.hub
@pytest.mark.full
def test_a_real_download_resumes(root, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    name, seen = "HuggingFaceTB/SmolVLM-256M-Instruct", []
    with pytest.raises(Cancel):
        resolve(name, [root], progress=cancel_halfway)
    folder = resolve(name, [root], progress=lambda done, total: seen.append(done / total))
    assert min(share for share in seen if share) > 0.5
    assert (folder / "model.safetensors").stat().st_size == 513_028_808
    assert not list(folder.rglob("*.onnx"))
