"""Captioner without Ray, and the batch that its calls share."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from time import sleep

import datasets
import numpy as np
import pytest
from PIL import Image

from fovea_vlm import Captioner, Request, load
from fovea_vlm.engine.runtime.context import Context
from fovea_vlm.engine.runtime.runner import Runner
from fovea_vlm.engine.tasks.dataset import caption_folder
from fovea_vlm.engine.tasks.reports import merged
from fovea_vlm.engine.tasks.shared_run import SharedRun
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.films import damage_frame, film
from workbench.parity import noise

ASKED = {"prompt": "Describe it.", "max_tokens": 6, "sampling": "greedy", "max_megapixels": 0.01}
QUESTION = Request(images=[noise(96, 64)], **ASKED)
FILES = "0.png", "1.jpg", "2.webp", "3.mp4"


@pytest.fixture(scope="module")
def vlm():
    return load(tiny_checkpoint("qwen3_vl"), device="cpu", precision="fp32")


@pytest.fixture
def loads(vlm, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "fovea_vlm.engine.vlm.load", lambda model, *, device="auto": calls.append((model, device)) or vlm
    )
    return calls


@pytest.fixture(scope="module")
def folder(vlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioned")
    for seed, name in enumerate(FILES[:3]):
        noise(3, 2, seed).resize((96, 32 + 32 * seed)).save(folder / name)
    film(folder / FILES[3], range(4))
    caption_folder(vlm, folder, Request(**ASKED), prefix="ohwx,")
    return folder


def captions(folder):
    texts = [(folder / name).with_suffix(".txt").read_text("utf-8") for name in FILES]
    assert len(set(texts)) == len(FILES)
    return texts


def test_every_kind_of_value_gets_the_folder_runs_caption_from_one_model(folder, loads):
    step, paths = Captioner("model", device="cpu", column="x", prefix="ohwx,", **ASKED), [folder / n for n in FILES]
    columns = [
        paths,
        np.array(list(map(str, paths))),
        [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
        [{"bytes": None, "path": str(path)} for path in paths],
        [path.read_bytes() for path in paths[:3]],
        [Image.open(path) for path in paths[:3]],
        [np.asarray(Image.open(path)) for path in paths[:3]],
        np.asarray(Image.open(paths[0]))[None],
        [],
    ]
    for column in columns:
        rows = len(column)
        added = step({"x": column, "id": range(rows)})
        assert added.pop("x") is column
        expected = {"caption": captions(folder)[:rows], "finish_reason": ["length"] * rows, "error": [""] * rows}
        assert added == {"id": range(rows)} | expected
    assert loads == [("model", "cpu")]


def test_a_bad_row_fails_alone(folder, loads):
    bad = [b"<html>", None, "gone.png", np.zeros((8, 8, 3)), "a\0.png"]
    added = Captioner("model", prefix="ohwx,", **ASKED)({"image": [*bad, folder / FILES[0]]})
    assert added["caption"] == [""] * len(bad) + captions(folder)[:1]
    reasons = "The image cannot be read", "holds NoneType", "no file gone.png", "uint8", "cannot be read"
    assert all(reason in error for reason, error in zip(reasons, added["error"][:-1], strict=True))


def test_datasets_maps_it_and_leaves_the_images_bytes_alone(folder, loads):
    files = [{"bytes": (folder / name).read_bytes(), "path": None} for name in FILES[:3]]
    step = Captioner("model", prefix="ohwx,", **ASKED)
    dataset = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    before = datasets.fingerprint.Hasher.hash(step)
    mapped = dataset.map(step, batched=True, batch_size=2)
    assert list(mapped["caption"]) == captions(folder)[:3] and mapped.data["image"].to_pylist() == files
    assert datasets.fingerprint.Hasher.hash(step) == before != datasets.fingerprint.Hasher.hash(Captioner("model"))

    damaged = datasets.Dataset.from_dict({"image": [*files, {"bytes": b"<html>", "path": None}]})
    damaged = damaged.cast_column("image", datasets.Image(decode=False))
    mapped = damaged.map(pickle.loads(pickle.dumps(step)), batched=True, batch_size=3, remove_columns=["image"])
    assert list(mapped["caption"]) == [*captions(folder)[:3], ""] and "cannot be read" in mapped[3]["error"]
    assert mapped.column_names == ["caption", "finish_reason", "error"] and len(loads) == 2


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({"max_token": 5}, {}, "no setting max_token"),
        ({"max_tokens": 0}, {}, "max_tokens must be"),
        ({"preset": "typo"}, {}, "no preset typo"),
        ({}, {"jpg": []}, "one of: jpg"),
        ({}, {"image": "a.png"}, "batched=True"),
        ({}, {"image": [], "caption": []}, "column_prefix"),
        ({}, [], "dict of columns"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_loaded(loads, settings, batch, message):
    with pytest.raises(FoveaError, match=message):
        Captioner("model", **settings)(batch)
    assert not loads


def test_a_prefix_keeps_the_old_captions(folder, loads):
    step = Captioner("model", column_prefix="new_", prefix="ohwx,", **ASKED)
    added = step({"image": [folder / FILES[0]], "caption": ["mine"]})
    assert (added["caption"], added["new_caption"]) == (["mine"], captions(folder)[:1])


def test_a_later_call_joins_the_batch_of_an_earlier_one(vlm, monkeypatch):
    run, begun, rows = SharedRun(lambda: vlm, QUESTION, 4), Event(), []
    long, short = replace(QUESTION, max_tokens=30), [replace(QUESTION, max_tokens=n) for n in (4, 5, 6)]
    expected = [reply.text for reply in vlm.generate([long, *short])]

    def step(self, answers, *rest, step=Runner.step):
        if not begun.is_set():
            begun.set()
            while len(run._waiting) < len(short):
                sleep(0.01)
        rows.append(len(answers))
        return step(self, answers, *rest)

    monkeypatch.setattr(Runner, "step", step)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run.answer, [long])
        assert begun.wait(60)
        later = run.answer(short)
    assert [reply.text for reply in (*first.result(), *later)] == expected and max(rows) == 4


def test_an_error_of_the_engine_reaches_the_caller_and_the_next_call_works(vlm, monkeypatch):
    run = SharedRun(lambda: vlm, QUESTION, 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Context, "finish", lambda *_: 1 / 0)
        run.answer([QUESTION] * 30)
    assert run.answer([QUESTION])[0].text == next(vlm.generate(QUESTION)).text


def test_reports_add_up_and_a_run_of_damaged_files_changes_no_name(vlm):
    def report_of(request):
        run = vlm.run([request], reuse_features=False)
        list(run)
        return run.report()

    one, damaged = report_of(QUESTION), report_of(replace(QUESTION, images=["gone.png"]))
    other = one | {"device": "Other", "notes": ["A note."], "tokens_per_second": 3 * one["tokens_per_second"]}
    whole = merged([damaged, merged([one, other]), one])
    assert whole.keys() == one.keys() and (damaged["decoder"], whole["decoder"]) == (None, "fast")
    assert (whole["device"], whole["notes"], whole["batch_size"]) == ("CPU, Other", ["A note."], one["batch_size"])
    assert whole["attention"]["prefill"] == {name: 3 * calls for name, calls in one["attention"]["prefill"].items()}
    assert whole["seconds"]["total"] == pytest.approx(3 * one["seconds"]["total"], abs=1e-3)
    assert whole["tokens_per_second"] == pytest.approx(one["tokens_per_second"] * 5 / 3, abs=0.2)


def test_a_note_is_logged_once(loads, tmp_path, caplog):
    path = film(tmp_path / "a.mp4", range(30))
    damage_frame(path, 0)
    captioner = Captioner("m", max_tokens=4, max_frames=2, max_megapixels=0.05)
    for _ in range(2):
        captioner({"image": [path]})
    assert sum("a.mp4 cannot be decoded before 1.2 s" in message for message in caplog.messages) == 1
