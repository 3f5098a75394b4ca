"""Downloads from a hub that misbehaves, into folders that hold the user's own files."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache
from safetensors.numpy import save

from fovea_vlm.engine.hub.catalogue import DEFAULT_MODEL
from fovea_vlm.engine.hub.model_files import local_files
from fovea_vlm.engine.hub.model_folders import flaw
from fovea_vlm.engine.hub.resolve import resolve
from fovea_vlm.errors import FoveaError
from workbench.hub_files import FILES, FIRST, ID, MEGABYTE, SECOND, gguf_of, model_files, put


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def without(*names):
    return {name: content for name, content in FILES.items() if name not in names}


class Cancel(BaseException):
    pass


def cancel_halfway(done, total):
    if done > total / 2:
        raise Cancel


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
    assert (hub.requests, local_files([root]).models) == (0, [ID])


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
    assert flaw(root / ID) and not local_files([root]).models
    hub.publish(ID, model_files(seed=1))
    hub.fetched.clear()
    hub.honours_ranges = honours_ranges
    assert content(resolve(ID, [root])) == FILES
    [(name, start)] = [fetch for fetch in hub.fetched if fetch[0].endswith(".safetensors")]
    assert name == SECOND and (start > MEGABYTE) == honours_ranges


def test_a_mirror_that_lists_only_its_newest_revision_resumes_it(hub, root):
    hub.lists_commits = False
    with pytest.raises(Cancel):
        resolve(ID, [root], progress=cancel_halfway)
    hub.fetched.clear()
    assert content(resolve(ID, [root])) == FILES
    assert dict(hub.fetched)[SECOND] > MEGABYTE


@pytest.mark.parametrize("lists_commits", [True, False])
def test_a_revision_that_is_gone_is_not_mixed_with_the_next(hub, root, lists_commits):
    with pytest.raises(Cancel):
        resolve(ID, [root], progress=cancel_halfway)
    (begun,) = hub.revisions[ID]
    hub.publish(ID, model_files(seed=1))
    del hub.revisions[ID][begun]
    hub.lists_commits = lists_commits
    with pytest.raises(FoveaError, match=r"replaced during its download\. Delete"):
        resolve(ID, [root])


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
    assert content(folder) == files and local_files([root]).models == [DEFAULT_MODEL]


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


def test_a_proxys_page_is_neither_a_listing_nor_part_of_a_file(hub, root):
    with pytest.raises(Cancel):
        resolve(ID, [root], progress=cancel_halfway)
    for hub.page_for in ("/api/", SECOND):
        with pytest.raises(FoveaError, match="such as a proxy or a login page"):
            resolve(ID, [root])
    hub.page_for = None
    assert content(resolve(ID, [root])) == FILES and hub.fetched[-1][1] > 0


@pytest.mark.parametrize("place", ["/api/", "config.json", SECOND])
def test_a_stalled_download_can_be_cancelled(hub, root, place):
    def cancel_once_stalled(*_):
        if hub.stalled.is_set():
            raise Cancel

    hub.stalls_at = place
    with pytest.raises(Cancel):
        resolve(ID, [root], progress=cancel_once_stalled)
    assert hub.stalled.is_set()
    hub.stalls_at = None
    assert content(resolve(ID, [root])) == FILES


def test_a_stale_index_is_passed_over_for_the_shards_that_are_there(hub, root):
    stale = {"weight_map": {str(n): f"model-0000{n}-of-00004.safetensors" for n in range(1, 5)}}
    files = FILES | {"model.safetensors.index.json": json.dumps(stale).encode()}
    hub.publish(ID, files)
    assert content(resolve(ID, [root])) == files


@pytest.fixture
def ggufs(hub, tmp_path):
    models = ["Cat-Q4_K_M", "Cat-Q4_K_S", "Cat-UD-Q4_K_XL", *(f"BF16/Cat-BF16-0000{n}-of-00002" for n in (1, 2))]
    files = dict.fromkeys((f"{name}.gguf" for name in models), gguf_of("qwen3vl", tmp_path))
    files |= dict.fromkeys((f"mmproj-{kind}.gguf" for kind in ("F32", "F16", "Q8_0")), gguf_of("clip", tmp_path))
    hub.publish(ID, files | {"README.md": b"", "config.json": b"{}", "flux-Q2_K.gguf": gguf_of("flux", tmp_path)})
    return files


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        (f"{ID}:Q4_K_M", ["Cat-Q4_K_M.gguf"]),
        (f"hf.co/{ID}:ud-q4_k_xl", ["Cat-UD-Q4_K_XL.gguf"]),
        (f"https://huggingface.co/{ID}/blob/main/Cat-Q4_K_S.gguf", ["Cat-Q4_K_S.gguf"]),
        (f"{ID}:BF16", ["Cat-BF16-00001-of-00002.gguf", "Cat-BF16-00002-of-00002.gguf"]),
    ],
)
def test_a_quantisation_fetches_only_its_files_and_one_mmproj(hub, root, ggufs, typed, names):
    with pytest.raises(Cancel):
        resolve(typed, [root], progress=cancel_halfway)
    assert not local_files([root]).models
    assert resolve(typed, [root]) == root / ID / names[0]
    assert set(content(root / ID)) == {name for name, _ in hub.fetched} == {*names, "mmproj-F16.gguf"}
    assert set(content(root / ID).values()) == set(ggufs.values())
    requests, listing = hub.requests, local_files([root])
    assert (listing.models, listing.mmprojs) == ([f"{ID}/{names[0]}"], [f"{ID}/mmproj-F16.gguf"])
    assert resolve(typed, [root]) == resolve(listing.models[0], [root]) and hub.requests == requests


def test_without_roots_a_gguf_goes_into_the_hubs_cache(hub, root, ggufs):
    file, requests = resolve(f"{ID}:Q4_K_M"), hub.requests
    assert try_to_load_from_cache(ID, file.name, cache_dir=constants.HF_HUB_CACHE) == str(file)
    assert resolve(f"{ID}:Q4_K_M", [root]) == file and hub.requests == requests


@pytest.mark.parametrize(
    ("ending", "message"),
    [("", "Add one of :BF16, :Q2_K, :Q4_K_M"), (":Q4_K", "0 files.*Cat-Q4_K_M.gguf"), (":Q2_K", "diffusion model")],
)
def test_a_gguf_that_cannot_be_had_costs_no_download(hub, root, ggufs, ending, message):
    with pytest.raises(FoveaError, match=message):
        resolve(ID + ending, [root])
    assert not root.exists()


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
