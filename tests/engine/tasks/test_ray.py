"""On a real Ray with two CPU workers. It lives in a process of its own, and the commands are run as a user would."""

import io
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest

from fovea_vlm import Captioner
from fovea_vlm.cli import main
from fovea_vlm.engine.tasks.ray_session import workers_on
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.local_ray import COMMAND_LINE, as_installed, local_ray, million_names, peak_gib, survivors
from workbench.mock_hub import mock_hub
from workbench.pack import ROOT
from workbench.parity import noise

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]
ASKED = {"precision": "fp32", "sampling": "greedy", "max_tokens": 4, "max_megapixels": 0.005}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in ASKED.items()]
ADDING = ["--existing", "append", "--prompt", "{file_name}, {old_caption}?", "--prefix", "ohwx,", "--device", "cpu"]
FILES, PATIENCE = 60, 600


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def hub(model):
    with mock_hub() as hub:
        hub.publish("maker/tiny", {file.name: file.read_bytes() for file in model.iterdir()})
        yield hub


@pytest.fixture(scope="module")
def installed(hub, tmp_path_factory):
    with as_installed() as environment:
        machine = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}', "OMP_NUM_THREADS": "1"}
        yield environment | machine | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}


@pytest.fixture(scope="module")
def ray(installed):
    with local_ray(installed) as ray:
        yield ray


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(FILES):
        noise(3, 2, seed).resize((64, 64)).save(folder / f"{seed:02}.png")
        (folder / f"{seed:02}.txt").write_text(f"tag{seed}")
    (folder / "05.png").write_text("<html>")
    return folder


@contextmanager
def fovea(environment, folder, *flags):
    """Its output goes to the file `output` beside the folder."""
    script = Path(environment["RAY_TMPDIR"], "site", "fovea")  # as pip's, which has no current folder on its path
    script.write_text(COMMAND_LINE)
    with open(folder.parent / "output", "wb") as output:
        command = [sys.executable, script, "caption", folder.name, *FLAGS, "--report", "report.json", *map(str, flags)]
        process = psutil.Popen(command, cwd=folder.parent, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
        print((folder.parent / "output").read_text("utf-8")[-5000:])


def until(found, process):
    deadline = time.monotonic() + PATIENCE
    while not (result := found()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.3)
    return result


def captions(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.txt")}


def written(folder):
    return sum(text.startswith(b"ohwx,") for text in captions(folder).values())


def plain_run(photos, model):
    plain = Path(shutil.copytree(photos, photos.parent / "plain"))
    report = photos.parent / "plain.json"
    assert main(["caption", str(plain), "--model", str(model), *FLAGS, *ADDING, "--report", str(report)]) == 1
    assert len({text.partition(b",")[2].partition(b",")[2] for text in captions(plain).values()}) > 10
    return captions(plain), json.loads(report.read_bytes())


@contextmanager
def held_up(image):
    """Whoever reads the image waits, as on a stalled disk. Gives functions to find that process and to mend it."""
    kept = image.rename(image.with_name(".kept"))
    os.mkfifo(image)
    pipe = os.open(image, os.O_RDWR)

    def reader(processes):
        for process in processes:
            with suppress(OSError):
                if str(image) in map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()):
                    return process

    try:
        yield reader, lambda: kept.replace(image)
    finally:
        with suppress(FileNotFoundError):
            kept.replace(image)
        os.close(pipe)


def addresses(processes):
    """Of every socket, listening or connected, at both of its ends."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.net_connections("inet")
    assert sum(each.status == psutil.CONN_LISTEN for each in found) >= 4
    ends = {ipaddress.ip_address(end.ip) for each in found for end in (each.laddr, each.raddr) if end}
    return {str(getattr(end, "ipv4_mapped", None) or end) for end in ends}


@pytest.mark.full
def test_two_workers_equal_a_plain_run_though_one_is_killed(ray, hub, model, photos):
    noise(64, 64).save(photos / "猫.png")
    before, (expected, plain) = captions(photos), plain_run(photos, model)
    (photos.parent / "torch.py").write_text("raise SystemExit('The current folder is on the import path.')")
    flags = ["--model", "maker/tiny", "--ray", ray.address, *ADDING]
    with held_up(photos / "17.png") as (reader, mend), fovea(ray.environment, photos, *flags) as driver:
        victim = until(lambda: reader(ray.processes()), driver)
        until(lambda: written(photos) >= FILES // 2 - 1, driver)  # one worker holds at most half
        assert addresses([driver, *ray.processes()]) <= {"127.0.0.1", "::1"}
        assert not any("libtorch" in part.path for part in driver.memory_maps())
        mend()
        victim.kill()
        assert driver.wait(PATIENCE) == 1
    assert captions(photos) == expected
    report = json.loads((photos.parent / "report.json").read_bytes())
    assert report.pop("workers") in (2, 3) and report.keys() == plain.keys() and report["model"] == "maker/tiny"
    same = "written", "skipped", "cut", "failed", "notes", "decoder", "device", "precision"
    assert [report[key] for key in same] == [plain[key] for key in same]
    assert (report["written"], [each["file"] for each in report["failed"]]) == (FILES, ["05.png"])
    assert "61 of 61, 0:00:00 left" in (photos.parent / "output").read_text("utf-8")
    assert Counter(name for name, _ in hub.fetched)["model.safetensors"] == 1
    assert main(["restore", str(photos)]) == 0 and captions(photos) == before


def test_a_local_ray_has_no_dashboard_and_no_statistics(ray):
    programs = {Path(word).name: process for process in ray.processes() for word in process.cmdline()[:3]}
    assert "dashboard.py" not in programs  # which is also what asks the clouds' metadata addresses
    assert programs["raylet"].environ()["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["webdataset", "parquet"])
def test_the_manuals_example(ray, model, tmp_path, kind):
    images, asked = {"bad": b"<html>"}, ASKED | {"max_tokens": 12, "max_megapixels": 0.05}
    for seed in range(5):
        noise(3, 2, seed).resize((32 + 64 * seed, 96)).save(file := io.BytesIO(), "JPEG")
        images[f"key{seed}"] = file.getvalue()
    (tmp_path / "shards").mkdir()
    for number, keys in enumerate((list(images)[:3], list(images)[3:])):
        if kind == "parquet":
            table = pyarrow.table({"__key__": keys, "jpg": [images[key] for key in keys]})
            pyarrow.parquet.write_table(table, tmp_path / "shards" / f"{number}.parquet")
            continue
        with tarfile.open(tmp_path / "shards" / f"{number}.tar", "w") as shard:
            for key in keys:
                entry = tarfile.TarInfo(f"{key}.jpg")
                entry.size = len(images[key])
                shard.addfile(entry, io.BytesIO(images[key]))
    manual = (ROOT / "docs" / "large-runs.md").read_text("utf-8")
    script = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    changes = {
        '"Qwen/Qwen3-VL-4B-Instruct"': f"{str(model)!r}, **{asked}",
        "num_gpus=1": "num_cpus=1",
        "size=8": "size=1",
    }
    if kind == "parquet":
        changes['ray.data.read_webdataset("/mnt/shards", decoder=None)'] = re.search(r"`(.*read_parquet.*?)`", manual)[
            1
        ]
    for old, new in changes.items():
        assert script.count(old) == 1
        script = script.replace(old, new)
    script, environment = script.replace("/mnt", str(tmp_path)), ray.environment | {"RAY_ADDRESS": ray.address}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=PATIENCE)
    rows = {row["__key__"]: row for row in pyarrow.parquet.read_table(tmp_path / "captions").to_pylist()}
    expected = Captioner(model, device="cpu", preset="training_caption", **asked)({"image": list(images.values())})
    assert rows.keys() == images.keys() and len(set(expected["caption"])) > 2 and rows["bad"]["error"]
    for column in ("caption", "finish_reason", "error"):
        assert [rows[key][column] for key in images] == expected[column]


@pytest.mark.parametrize(
    ("machines", "use_gpus", "threads", "workers"),
    [
        ([{"CPU": 8}, {"CPU": 64, "GPU": 8}, {"CPU": 12, "GPU": 2}], True, "", (10, 6, True)),
        ([{"GPU": 2}], True, "", (2, 1, True)),
        ([{"CPU": 64, "GPU": 8}], False, "", (1, 64, False)),
        ([{}, {"CPU": 8}, {"CPU": 32}], True, "", (2, 8, False)),
        ([{"CPU": 2}, {"CPU": 9}], True, "4", (2, 4, False)),
        ([{"CPU": 2}], True, "4", (1, 2, False)),
    ],
)
def test_the_number_of_workers(monkeypatch, machines, use_gpus, threads, workers):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert workers_on(machines, use_gpus) == workers


def test_a_cluster_of_only_a_head_is_refused():
    with pytest.raises(FoveaError, match="ray start"):
        workers_on([{"memory": 1e9}], True)


@pytest.mark.full
def test_a_run_on_its_own_ray_survives_kills_and_ctrl_c_and_leaves_no_process(installed, model, photos):
    noise(64, 64).save(photos / "\udcff.png")  # not UTF-8, so it cannot be in a prompt: it fails alone
    expected, _ = plain_run(photos, model)
    (photos.parent / "tiny").symlink_to(model)
    flags = ["--model", "tiny", "--ray", *ADDING]
    for stop, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        done = written(photos)
        last = photos / ("59.png" if done else "17.png")
        with held_up(last) as (reader, _), fovea(installed, photos, *flags) as run:
            until(lambda: reader(run.children(recursive=True)), run).kill()
            until(lambda done=done: written(photos) > done, run)
            processes = run.children(recursive=True)
            assert addresses([run, *processes]) <= {"127.0.0.1", "::1"}
            run.send_signal(stop)
            assert run.wait(PATIENCE) == status and not survivors(processes)
        assert done < written(photos) < FILES - 1
    with fovea(installed, photos, *flags) as run:
        assert run.wait(PATIENCE) == 1
    assert captions(photos) == expected


@pytest.mark.full
@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (0, ["--model", "./typo"], "neither a folder"),
        (2, [], "2 Ray workers, each with a GPU.*no device 'gpu:0'"),  # GPUs that PyTorch cannot use
    ],
)
def test_a_worker_that_cannot_load_stops_the_run_with_the_cause(installed, model, photos, gpus, flags, message):
    machine = {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": gpus}), "CUDA_VISIBLE_DEVICES": "98,99"}
    before = captions(photos)
    with fovea(installed | machine, photos, "--ray", "--existing", "overwrite", "--model", model, *flags) as run:
        assert run.wait(PATIENCE) == 1
    output = (photos.parent / "output").read_text("utf-8")
    assert re.search(message, output, re.DOTALL) and f"fovea: On {socket.gethostname()}: " in output
    assert "Traceback" not in output and captions(photos) == before


@pytest.mark.full
def test_an_address_without_a_cluster_is_named(ray, photos):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with fovea(ray.environment, photos, "--existing", "overwrite", "--ray", address) as run:
            assert run.wait(PATIENCE) == 1
    assert f"fovea: Ray cannot be reached at {address}" in (photos.parent / "output").read_text("utf-8")


@pytest.mark.full
def test_a_million_files_keep_the_driver_under_a_gib(installed, model, tmp_path):
    million_names(folder := tmp_path / "million")
    with fovea(installed, folder, "--ray", "--model", model) as run:
        until(lambda: (folder / "0000200.txt").exists(), run)
        peak = peak_gib(run)
        processes = run.children(recursive=True)
        run.send_signal(signal.SIGINT)
        assert run.wait(PATIENCE) == 130 and not survivors(processes)
    assert peak < 1 and "of 1,000,000" in (tmp_path / "output").read_text("utf-8")
