"""The inputs that several nodes share. Saved workflows hold widget values by position: only ever append."""

from numbers import Number
from typing import Any

from comfy_api.latest import io

from ..engine import limits
from ..engine.chat.presets import presets, presets_that_take_a_prompt, prompt_for
from ..engine.request import Request
from ..errors import FoveaError
from .comfy_internals import preset_folder

VlmWire = io.Custom("FOVEA_VLM")
HistoryWire = io.Custom("FOVEA_HISTORY")
WordingWire = io.Custom("FOVEA_WORDING")
Wording = dict[str, Any]  # fields of a Request
_DEFAULT = Request()


def vlm_input() -> io.Input:
    return VlmWire.Input("vlm", tooltip="The model, from Fovea Load Model.")


def wording_input() -> io.Input:
    return WordingWire.Input("wording", optional=True, tooltip="How to word the answer, from Fovea Wording.")


def count_input() -> io.Input:
    tooltip = "How many answers to write for each question, from seed, seed + 1, and so on. They run as one batch."
    return io.Int.Input("count", default=1, min=1, max=limits.MAX_COUNT, optional=True, tooltip=tooltip)


def seed_input(tooltip: str) -> io.Input:
    fixed = io.ControlAfterGenerate.fixed
    return io.Int.Input("seed", default=0, min=0, max=limits.MAX_SEED, control_after_generate=fixed, tooltip=tooltip)


def report_output() -> io.Output:
    return io.String.Output("report", tooltip="JSON: what really ran, how fast, and every fallback with its reason.")


def max_tokens_input(default: int = _DEFAULT.max_tokens, advanced: bool | None = None) -> io.Input:
    tooltip = "The longest answer, reasoning included. A token is about three quarters of a word."
    return io.Int.Input("max_tokens", default=default, min=1, max=limits.MAX_TOKENS, tooltip=tooltip, advanced=advanced)


def max_megapixels_input() -> io.Input:
    tooltip = "Larger images are shrunk to this. More shows finer detail, and costs time and VRAM."
    return _tuning(io.Float, "max_megapixels", tooltip, min=0.01, max=limits.MAX_MEGAPIXELS, step=0.01)


def ask_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "preset",
            options=presets(preset_folder()),
            extra_dict={"take_prompt": presets_that_take_a_prompt(preset_folder())},  # for web/panel.js
            tooltip="A ready question. Add your own as .txt files in ComfyUI's user/fovea/presets folder.",
        ),
        io.String.Input(
            "prompt",
            default="",
            multiline=True,
            tooltip="Your own question, which replaces the preset. The rewrite presets work on this text.",
        ),
        max_tokens_input(),
        io.Combo.Input(
            "sampling",
            options=["model", "greedy", "custom"],
            tooltip="model: its maker's settings. greedy: always the likeliest token. custom: the advanced values.",
        ),
        seed_input("Change it for another answer. It has no effect on greedy sampling."),
    ]


def tune_inputs() -> list[io.Input]:
    custom = "For custom sampling."
    return [
        _tuning(io.String, "system_prompt", "Standing instructions, given before the question.", multiline=True),
        max_megapixels_input(),
        _tuning(io.Int, "max_frames", "A longer video is sampled evenly to this.", min=1, max=limits.MAX_FRAMES),
        _tuning(io.Combo, "thinking", "Whether the model reasons before it answers.", options=["auto", "on", "off"]),
        _tuning(io.Int, "thinking_budget", "The most tokens of reasoning; 0 sets none.", min=0, max=limits.MAX_TOKENS),
        _tuning(io.String, "json_schema", "A JSON Schema that the answer will follow.", multiline=True),
        _tuning(io.Float, "temperature", f"{custom} Higher is more varied.", min=0.0, max=5.0, step=0.01),
        _tuning(io.Float, "top_p", f"{custom} The share of probability to draw from.", min=0.01, max=1.0, step=0.01),
        _tuning(io.Int, "top_k", f"{custom} How many of the likeliest tokens to draw from; 0 is all.", min=0, max=1000),
        _tuning(
            io.Float, "min_p", f"{custom} Drops tokens under this share of the likeliest.", min=0, max=1, step=0.01
        ),
        _tuning(io.Float, "repetition_penalty", f"{custom} Above 1 discourages repeats.", min=0.5, max=3.0, step=0.01),
    ]


def _tuning(kind: Any, name: str, tooltip: str, **options: Any) -> io.Input:
    return kind.Input(name, default=getattr(_DEFAULT, name), tooltip=tooltip, advanced=True, **options)


def text_of(name: str, value: object) -> str:
    """What was wired into a text input. A node with an output of any type can send anything."""
    if value is None or isinstance(value, str | Number):
        return "" if value is None else str(value)
    raise FoveaError(
        f"`{name}` takes text, and the node wired into it gave a value of type {type(value).__name__}. "
        "Turn that into text first."
    )


def request_from(preset: str, prompt: object, wording: Wording | None = None, **widgets: Any) -> Request:
    """The question that the widgets of `ask_inputs` and `tune_inputs` describe."""
    for name in ("system_prompt", "json_schema"):
        if name in widgets and not (name == "json_schema" and isinstance(widgets[name], dict)):
            widgets[name] = text_of(name, widgets[name])
    question = prompt_for(text_of("preset", preset), text_of("prompt", prompt), preset_folder())
    return Request(prompt=question, **widgets, **(wording or {}))
