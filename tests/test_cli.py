import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import jsonschema
import pytest
from PIL import Image
from skimage import data

from fovea_vlm import cli
from fovea_vlm.cli import main
from fovea_vlm.engine.request import Request
from fovea_vlm.engine.runtime.context import Context
from fovea_vlm.engine.tasks.enhancement import TARGETS, enhancement
from fovea_vlm.engine.vlm import load
from fovea_vlm.printable import printable
from workbench.checkpoints import tiny_checkpoint
from workbench.films import film
from workbench.pack import ROOT

SMOLVLM = ["--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--device", "cpu", "--precision", "fp32"]
TARGET = next(iter(TARGETS))
BRIEF = ["--max-megapixels", "0.25", "--sampling", "greedy"]
LAUNCH = "from workbench.pack import load_pack; load_pack(); from fovea_vlm.cli import main; raise SystemExit(main())"


@pytest.fixture
def tiny():
    model = str(tiny_checkpoint("qwen3_vl"))
    return ["--model", model, "--device", "cpu", "--precision", "fp32", "--max-tokens", "6", *BRIEF]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(data.chelsea()).resize((96, 64)).save("猫 [1].png")
    Image.fromarray(data.coffee()).resize((64, 96)).save("cup.png")
    return tmp_path


def start(*arguments, python=(), **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *python, "-c", LAUNCH, *arguments],
        env=os.environ | environment | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def report(folder):
    return json.loads((folder / "report.json").read_bytes())


def test_help_imports_nothing_heavy(here):
    output, imports = start("caption", "--help", python=["-X", "importtime"]).communicate()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "--max-tokens" in output and "argparse" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "numpy", "PIL", "triton", "av"}


def test_output_is_utf_8_under_a_windows_code_page(here):
    process = start("describe", "犬.png", PYTHONIOENCODING="cp1252")
    assert process.communicate()[1].startswith("fovea: There is no file 犬.png.") and process.returncode == 1


def test_describe_prints_the_engines_answers_in_order_and_goes_on_after_a_bad_file(here, tiny, capsys):
    (here / "bad.jpg").write_text("<html>")
    film(here / "clip.mp4", range(4))
    files = ["猫 [1].png", "bad.jpg", "clip.mp4", "c*.png"]
    assert main(["describe", *files, *tiny, "--prompt", "What?", "--report", "report.json"]) == 1
    output, errors = capsys.readouterr()
    options = {"prompt": "What?", "max_tokens": 6, "sampling": "greedy", "max_megapixels": 0.25}
    requests = [Request(images=[files[0]], **options), Request(video=files[2], **options)]
    replies = load(tiny[1], device="cpu", precision="fp32").generate(
        [*requests, Request(images=["cup.png"], **options)]
    )
    names = [files[0], "clip.mp4", "cup.png"]
    assert output == "".join(f"{name}: {printable(reply.text)}\n" for name, reply in zip(names, replies, strict=True))
    assert "bad.jpg cannot be read" in errors and "cup.png: The answer was truncated" in errors
    assert [reply["frames"] for reply in report(here)["replies"]] == [1, 4, 1]


@pytest.mark.parametrize(
    ("arguments", "frames"),
    [(["*.png", "--batch-mode", "together"], 2), (["*.png", "--batch-mode", "video"], 2), (["--prompt", "Hi"], 0)],
)
def test_one_answer_about_several_images_or_none(here, tiny, arguments, frames):
    choices = ["--decoder", "stock", "--attention", "eager"]
    assert main(["describe", *arguments, *tiny, *choices, "--report", "report.json"]) == 0
    assert [reply["frames"] for reply in report(here)["replies"]] == [frames]
    assert (report(here)["decoder"], list(report(here)["attention"]["prefill"])) == ("stock", ["eager"])


def test_a_schema_and_a_preset_come_from_files_as_notepad_saves_them(here, tiny, capsys):
    (here / "schema.json").write_bytes('{"const":\r\n"é"}'.encode("utf-8-sig"))
    (here / "mine.txt").write_bytes("Quoi ?\r\n".encode("utf-8-sig"))
    tokens = []
    for question in (["--preset", "mine.txt"], ["--prompt", "Quoi ?"]):
        flags = ["--json-schema", "schema.json", "--max-tokens", "20", "--report", "report.json"]
        assert main(["describe", "cup.png", *tiny, *question, *flags]) == 0
        assert json.loads(capsys.readouterr().out) == "é"
        tokens.append(report(here)["replies"][0]["prompt_tokens"])
    assert tokens[0] == tokens[1]


def test_caption_sums_up_and_fails_if_a_file_did(here, tiny, capsys):
    assert main(["caption", f'{here}"', *tiny, "--prefix", "ohwx,"]) == 0
    assert (here / "cup.txt").read_text("utf-8").startswith("ohwx, ")
    output, errors = capsys.readouterr()
    assert output == "2 written (2 truncated), 0 skipped, 0 failed\n" and "2 of 2, 0:00:00 left" in errors
    (here / "bad.jpg").touch()
    assert main(["caption", ".", *tiny]) == 1
    output, errors = capsys.readouterr()
    assert output == "0 written (0 truncated), 2 skipped, 1 failed\n" and "bad.jpg cannot be read" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["describe"], "Name an image"),
        (["describe", "."], "fovea caption"),
        (["describe", "cup.png", "--preset", "typo"], "no preset typo"),
        (["describe", "cup.png", "--model", "./no/such/folder"], "neither a folder"),
        (["describe", "cup.png", "--json-schema", "gone.json"], "gone.json"),
        (["describe", "cup.png", "--max-tokens", "0"], "max_tokens"),
        (["describe", "cup.png", "--device", "gpu:99"], "no device"),
        (["describe", "cup.png", "--batch-mode", "video", "--fps", "0"], "--fps"),
        (["describe", "cup.png", "--report", "gone/report.json"], "report cannot be written"),
        (["describe", "cup.png", "--preset", "gone/tags.txt"], "no file gone"),
        (["caption", "typo"], "no folder typo"),
        (["caption", ".", "--batch-size", "-1"], "batch_size"),
    ],
)
def test_mistakes_get_a_message_and_status_1(here, tiny, capsys, arguments, message):
    assert main([arguments[0], *tiny, *arguments[1:]]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["describe", "cup.png", "--max-tokens", "999999"], "max_tokens must be"),
        (["describe", "cup.png", "--count", "0"], "--count"),
        (["describe", "cup.png", "--presence-penalty", "99"], "presence_penalty"),
        (["describe", "--target", TARGET], "nothing to enhance"),
        (["caption", ".", "--max-megapixels", "65"], "max_megapixels must be"),
        (["caption", ".", "--batch-size", "-1"], "batch_size"),
        (["caption", ".", "--limit", "-1"], "limit"),
        (["caption", ".", "--extension", ".py"], "must end in"),
        (["caption", ".", "--pattern", "*.jpg"], "matches the pattern"),
        *((["caption", ".", f"--shard={shard}"], "from 0 to N - 1") for shard in ("2/2", "0/0", "-1/2", "1", "")),
        (["caption", ".", "--ray", "--device", "gpu:1"], "CUDA_VISIBLE_DEVICES"),
        (["caption", ".", "--ray", "ray://127.0.0.1:10001"], "HOST:PORT"),
        (["caption", ".", "--ray", ""], "HOST:PORT"),
        (["doctor", "--precision", "fp32"], "Name it with --model"),
        (["restore", "."], "nothing to undo"),
        (["restore", "typo"], "no folder typo"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_fetched(here, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(cli, "load_model", lambda _: pytest.fail("The model was loaded."))
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_a_folder_with_nothing_to_do_loads_no_model_and_keeps_the_reports_keys(here, monkeypatch, capsys):
    monkeypatch.setattr(cli, "load_model", lambda _: pytest.fail("The model was loaded."))
    for image in here.glob("*.png"):
        image.with_suffix(".txt").write_text("mine")
    assert main(["caption", ".", "--export", "metadata.jsonl", "--report", "report.json"]) == 0
    output, errors = capsys.readouterr()
    assert output == "0 written (0 truncated), 2 skipped, 0 failed\n" and "nothing to caption" in errors
    assert (here / "metadata.jsonl").read_text("utf-8").count("mine") == 2
    keys = json.loads((ROOT / "tests" / "server" / "frozen" / "interface.json").read_bytes())["report"]
    assert {*keys["all"], *keys["folder"]} <= report(here).keys()
    assert all(set(keys[part]) <= report(here)[part].keys() for part in ("attention", "seconds"))


def test_chosen_files_are_added_to_and_restored(here, tiny, capsys):
    old = {here / "cup.tags": b"cup, Blurry\r\n", here / "猫 [1].tags": b"cat"}
    for file, content in old.items():
        file.write_bytes(content)
    choice = ["--extension", "tags", "--redo-if", "blurry", "--redo-if", "dog", "--existing", "append"]
    assert main(["caption", ".", *tiny, *choice, "--start-with", "This {file_name} is", "--max-tokens", "20"]) == 0
    assert (here / "cup.tags").read_text("utf-8").startswith("cup, Blurry, This cup is")
    assert "1 skipped" in capsys.readouterr().out
    assert main(["restore", "."]) == 0
    output, errors = capsys.readouterr()
    assert output.startswith("1 restored, 0 removed") and "(append)" in errors and "cup.tags" in errors
    assert {file: file.read_bytes() for file in old} == old


def test_count_target_and_wording_ask_as_the_nodes_do(here, tiny, capsys):
    wording = ["--instructions", "Be brief.", "--banned-phrases", "a", "--banned-phrases", "the", "--trim"]
    flags = [*tiny[:8], "--target", TARGET, "--prompt", "a fox", "--seed", "4", "--presence-penalty", "1"]
    assert main(["describe", *flags, *wording, "--count", "2"]) == 0
    given = {"instructions": "Be brief.", "banned_phrases": ["a", "the"], "presence_penalty": 1.0, "trim": True}
    requests = [replace(enhancement("a fox", TARGET, seed=seed), max_tokens=6, **given) for seed in (4, 5)]
    texts = [reply.text for reply in load(tiny[1], device="cpu", precision="fp32").generate(requests)]
    assert capsys.readouterr().out == "".join(f"{printable(text)}\n" for text in texts) and texts[0] != texts[1]


def answer_with(monkeypatch, text):
    def finish(self, work, finish=Context.finish):
        index, reply = finish(self, work)
        return index, replace(reply, text=text, finish_reason="stop")

    monkeypatch.setattr(Context, "finish", finish)


def test_an_empty_answer_is_a_failure(here, tiny, monkeypatch, capsys):
    answer_with(monkeypatch, "")
    assert main(["describe", "cup.png", *tiny]) == 1
    assert "The answer is empty" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such file names")
def test_control_characters_do_not_reach_the_terminal(here, tiny, monkeypatch, capsys):
    answer_with(monkeypatch, "a\x1b]0;title\x07\r\x9b\nb")
    (here / "bad\x1b[2J\n.png").touch()
    assert main(["describe", "cup.png", "bad\x1b[2J\n.png", *tiny]) == main(["caption", ".", *tiny]) == 1
    output, errors = capsys.readouterr()
    assert output.startswith("cup.png: a\\u001b]0;title\\u0007\\u000d\\u009b\nb\n")
    assert "bad\\u001b[2J\\u000a.png" in errors and "\x1b" not in output + errors


def test_a_report_replaces_only_a_report(here, tiny, capsys):
    photo = (here / "cup.png").read_bytes()
    assert main(["describe", *tiny, "--report", "cup.png", "猫 [1].png"]) == 1
    assert "would replace cup.png" in capsys.readouterr().err and (here / "cup.png").read_bytes() == photo
    for _ in range(2):
        assert main(["describe", "cup.png", *tiny, "--report", "report.json", "--top-k", "3"]) == 0
    assert "no effect without --sampling custom" in capsys.readouterr().err


def test_a_missing_library_gets_a_message(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "fovea_vlm.engine.diagnostics.doctor", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["doctor"]) == 1
    assert "Install PyTorch" in capsys.readouterr().err


def test_without_the_extra_ray_gives_the_install_command(here, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["caption", ".", "--ray"]) == 1
    assert 'pip install ".[ray]"' in capsys.readouterr().err


def test_doctor_prints_its_findings(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert set(findings["checks"].values()) == {"passed"} and "model" not in findings


def test_doctor_examines_a_model_after_the_machine(tiny, capsys):
    assert main(["doctor", *tiny[:6]]) == 0
    printed = capsys.readouterr()
    findings = json.loads(printed.out)
    model = findings["model"]
    assert all(f"Trying {name}." in printed.err for name in model["runs"])
    assert findings["checks"] and (model["model"], model["precision"]) == (tiny[1], "fp32")
    assert {model["runs"][f"sdpa, {decoder} decoder"]["verdict"] for decoder in ("stock", "fast")} == {"passed"}


def test_doctor_keeps_the_machines_findings_if_the_model_does_not_load(tiny, capsys):
    assert main(["doctor", *tiny[:6], "--lora", "./typo"]) == 1
    findings = json.loads(capsys.readouterr().out)
    assert not findings["ok"] and "typo" in findings["model"]["error"]
    assert set(findings["checks"].values()) == {"passed"}


@pytest.mark.full
@pytest.mark.hub
def test_real_photos_are_captioned_rightly_across_a_kill(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    subjects = {"1.jpg": (data.chelsea, "cat"), "2.webp": (data.coffee, "cup"), "3.png": (data.astronaut, "woman")}
    subjects["4.tif"] = (lambda: data.stereo_motorcycle()[0], "motor")
    for name, (photo, _) in subjects.items():
        Image.fromarray(photo()).save(name)
    arguments = ["caption", ".", *SMOLVLM, *BRIEF, "--preset", "short_caption", "--max-tokens", "24"]
    with start(*arguments, "--batch-size", "1") as process:
        while process.poll() is None and not (tmp_path / "2.txt").exists():
            time.sleep(0.02)
        process.kill()
        errors = process.communicate()[1]
    finished = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*.txt")}
    assert 0 < len(finished) < 4, errors
    assert main(arguments) == 0
    assert f"{len(finished)} skipped, 0 failed" in capsys.readouterr().out
    assert {file: file.stat().st_mtime_ns for file in finished} == finished
    for name, (_, word) in subjects.items():
        assert word in (tmp_path / name).with_suffix(".txt").read_text("utf-8").lower()


@pytest.mark.hub
def test_a_json_answer_about_a_real_photo_validates(tmp_path, capsys):
    Image.fromarray(data.chelsea()).save(tmp_path / "photo.jpg")
    properties = {"animal": {"enum": ["dog", "cat", "horse"]}, "count": {"type": "integer", "minimum": 0, "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    # Saying "JSON" keeps the schema out of the prompt. A model this small copies the first value that it reads.
    question = ["--prompt", "Which animal is this, and how many? Answer in JSON.", "--json-schema", json.dumps(schema)]
    assert main(["describe", str(tmp_path / "photo.jpg"), *SMOLVLM, *BRIEF, *question]) == 0
    document = json.loads(capsys.readouterr().out)
    jsonschema.validate(document, schema)
    assert document["animal"] == "cat"
