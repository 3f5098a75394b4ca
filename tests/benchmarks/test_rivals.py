"""The rivals group's checks and bookkeeping, against a stand-in for an OpenAI-style server."""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rival_engine import WrongAnswer
from rival_files import RELEASE, Workload
from rival_openai import OpenAiServer
from rivals_group import further_rival, ratios
from run import named_server, record


class Chat(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "served"}]})

    def do_POST(self):
        self.server.asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        text = f" {self.server.word}" * min(body["max_tokens"], self.server.most_tokens)
        self.reply({"choices": [{"message": {"content": text}}], "usage": {"prompt_tokens": self.server.prompt_tokens}})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        vars(server).update(word="cat", prompt_tokens=40, most_tokens=99, asked=[])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def rival(chat, tmp_path):
    (tmp_path / RELEASE).mkdir()
    expected = {"prompt_tokens": 40, "first_words": [["dog", "cat"]] * 3}
    (tmp_path / RELEASE / "expected.json").write_text(json.dumps(expected))
    workload = Workload(tmp_path, side=32, caption_tokens=12, folder_images=4, folder_tokens=6)
    return OpenAiServer(workload, f"http://127.0.0.1:{chat.server_port}/v1")


def test_a_server_sees_an_image_twice_only_for_a_second_question(chat, rival):
    figures = dict(further_rival(rival.workload, rival.url))
    assert figures.keys() == {"caption", "caption_runs", "first_token", "second_question", "folder"}
    images = [body["messages"][0]["content"][0]["image_url"]["url"] for body in chat.asked]
    assert len(set(images[10:14])) == 1  # the second questions
    assert len(set(images)) == len(images) - 3
    assert [body["max_tokens"] for body in chat.asked] == [1] * 3 + [8] + [12] * 3 + [1] * 7 + [6] * 4
    assert {(body["model"], body["ignore_eos"]) for body in chat.asked} == {("served", True)}


@pytest.mark.parametrize(
    ("fault", "work", "message"),
    [
        ({"word": "bird"}, "check", "starts with ' bird'"),
        ({"prompt_tokens": 24}, "check", "has 24 tokens"),
        ({"most_tokens": 11}, "caption", "11 of 12 tokens"),
        ({"most_tokens": 5}, "folder", "5 of 6 tokens"),
    ],
)
def test_a_server_that_does_other_work_gets_no_time(chat, rival, fault, work, message):
    vars(chat).update(fault)
    with pytest.raises(WrongAnswer, match=message):
        getattr(rival, work)()


def test_a_rival_counts_at_its_best_and_fovea_at_its_worse_precision():
    raw = {
        "fovea": {"caption": 2.0, "folder": 10.0},
        "llama_cpp": {"caption": 5.0, "caption otherwise": 4.0, "folder in 32 slots": 30.0, "folder in 64 slots": 40.0},
        "llama_cpp_q4_k_m": {"caption": 1.5},
        "core": {"errors": ["it did not start"]},
    }
    without_gguf = {"caption_vs_llama_cpp_16_bits": 2.0, "folder_vs_llama_cpp": 3.0}
    assert ratios(raw) == without_gguf
    raw["fovea_q4_k_m"] = {"caption": 1.0}
    assert ratios(raw) == without_gguf | {"caption_vs_llama_cpp_q4_k_m": 1.5, "caption_vs_llama_cpp": 1.5}


def test_figures_are_saved_as_they_come_and_outlive_a_failure(tmp_path):
    file = tmp_path / "results.json"

    def group():
        yield {"caption_vs_core": 2.0, "failed": ["rivals: other"], "raw": {"core": 1}}
        assert json.loads(file.read_text())["caption_vs_core"] == 2.0
        yield {"caption_vs_core": 2.0, "turn_vs_core": 3.0, "failed": ["rivals: other"], "raw": {"core": 2}}
        raise SystemExit("fell back")

    record("rivals", group, {"failed": ["batch"], "raw": {}}, file)
    assert json.loads(file.read_text()) == {
        "caption_vs_core": 2.0,
        "turn_vs_core": 3.0,
        "failed": ["batch", "rivals: other", "rivals"],
        "raw": {"rivals": {"core": 2}},
    }


def test_a_further_rival_has_its_own_name_and_is_on_loopback():
    assert named_server("vllm=http://localhost:8000/v1") == ("vllm", "http://localhost:8000/v1")
    for text in ("vllm", "core=http://localhost:8000", "vllm=http://localhost.invalid:8000"):
        with pytest.raises(argparse.ArgumentTypeError):
            named_server(text)
