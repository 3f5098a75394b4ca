"""The real frontend in Chromium: the pinned one with canvas nodes, and the newest with Vue nodes."""

import json
import sys
from pathlib import Path

import pytest

from workbench.environment import overlay
from workbench.hosting import PACK_FOLDER
from workbench.pack import ROOT
from workbench.workflows import as_prompt

browser = pytest.importorskip("workbench.browser")
pytestmark = [pytest.mark.server, pytest.mark.xdist_group("server")]
EXAMPLES = sorted(file.stem for file in (ROOT / "example_workflows").glob("*.json"))
FROZEN = Path(__file__).with_name("frozen")
MARKUP = '<img src=x onerror="window.broken=1"> **bold** [[link|http://127.0.0.1/]]'


@pytest.fixture(scope="module", params=["pinned", "newest"])
def page(request, server):
    newest = request.param == "newest"
    frontend = overlay(sys.executable, "newest-frontend", ["comfyui-frontend-package"]) if newest else None
    with browser.comfyui_page(server, frontend) as page:
        version = page.evaluate("window.__COMFYUI_FRONTEND_VERSION__")
        assert (version == "1.47.12") != newest
        yield page


def example(server, name):
    return server.ask(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json")


def as_sent(page):
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {key: node["inputs"] for key, node in prompt.items() if node["class_type"].startswith("Fovea")}


def set_widgets(page, kind, **values):
    script = """([kind, values]) => {
        for (const node of app.graph.nodes.filter((node) => node.type === kind))
            for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
    }"""
    page.evaluate(script, [kind, values])


def test_every_example_opens_and_runs(server, page):
    assert sorted(server.ask("/workflow_templates")[PACK_FOLDER]) == EXAMPLES
    known = server.ask("/object_info")
    for name in EXAMPLES:
        workflow = example(server, name)
        browser.open_workflow(page, workflow)
        assert page.evaluate("app.graph.nodes.every((node) => node.type in LiteGraph.registered_node_types)"), name
        expected, sent = as_prompt(workflow, known), as_sent(page)
        assert sent and sent == {key: expected[key]["inputs"] for key in sent}, name
        for kind in ("FoveaGenerate", "FoveaCaptionFolder", "FoveaDetect"):
            set_widgets(page, kind, max_tokens=12)  # a random model never stops by itself
        assert browser.press_run(page) is None, name
        page.locator(".fovea-answer").first.wait_for(state="attached")


@pytest.mark.parametrize("version", [file.stem.partition("-")[2] for file in FROZEN.glob("workflow-*.json")])
def test_workflows_saved_by_earlier_versions_mean_the_same(page, version):
    browser.open_workflow(page, json.loads((FROZEN / f"workflow-{version}.json").read_bytes()))
    then, now = json.loads((FROZEN / f"prompt-{version}.json").read_bytes()), as_sent(page)
    assert len(now) == 6
    for key, inputs in now.items():
        assert then[key]["inputs"].items() <= inputs.items()


def test_the_answer_stays_as_text_with_its_summary_warnings_and_copy_button(server, page):
    browser.open_workflow(page, example(server, "caption"))
    set_widgets(page, "FoveaLoadModel", attention="blackwell_fmha")
    set_widgets(page, "FoveaGenerate", json_schema=json.dumps({"const": MARKUP}))
    assert browser.press_run(page) is None
    panel = page.locator(".fovea-panel", has_text="tok/s")
    answer = panel.locator(".fovea-answer").text_content()
    assert json.loads(answer) == MARKUP
    assert panel.locator("img, a, strong").count() == 0 and not page.evaluate("window.broken")
    assert "blackwell_fmha" in " ".join(panel.locator(".fovea-warning").all_text_contents())
    assert "tok/s · vision sdpa · prefill sdpa" in panel.locator(".fovea-summary").text_content()

    panel.get_by_role("button", name="Copy").click()
    panel.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == answer
    saved = page.evaluate("app.graph.serialize().nodes.find((node) => node.type === 'FoveaGenerate').widgets_values")
    assert len(saved) == 19 and saved[4:6] == [0, "fixed"]  # the panel is not saved, and the seed stays

    set_widgets(page, "FoveaGenerate", json_schema="{")
    message = browser.press_run(page)
    assert page.locator(".fovea-panel", has_text="Stopped").locator(".fovea-warning").text_content() == message.strip()
    page.keyboard.press("Escape")


def test_the_dropdown_says_why_a_backend_cannot_run(server, page):
    browser.open_workflow(page, example(server, "caption"))
    browser.open_dropdown(page, "FoveaLoadModel", "attention")
    page.get_by_text("rdna4_h72 (not here: Triton needs").click()
    assert as_sent(page)["1"]["attention"] == "rdna4_h72"
