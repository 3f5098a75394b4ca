"""ComfyUI's single-file text encoders, against the folders that they were made from."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fovea_vlm import Request, load
from fovea_vlm.engine.hub.model_files import local_files
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import TEXT_ONLY, tiny_checkpoint
from workbench.edited import edited_copy
from workbench.gguf_files import tiny_ggufs
from workbench.parity import noise
from workbench.text_encoders import encoder_tensors, quantise_with_kitchen, save_encoder

UP = "model.layers.0.mlp.up_proj.weight"


def edit(file, change):
    settings = json.loads(file.read_bytes())
    change(settings)
    file.write_text(json.dumps(settings))


def as_released(family, folder):
    """A tiny folder with the settings of the releases, since a file states none."""
    if family != "gemma3":
        edited_copy(family, folder)
    else:
        shutil.copytree(tiny_ggufs([family])[family].folder, folder)
        edit(folder / "config.json", lambda config: config.update(mm_tokens_per_image=4))
        edit(folder / "processor_config.json", lambda processor: processor.update(image_seq_length=4))
    if family.startswith("gemma"):
        released = {"sliding_window": 512 if "_e" in family else 1024}
        released["final_logit_softcapping"] = None if family == "gemma3" else 30.0
        edit(folder / "config.json", lambda config: config["text_config"].update(released))
    return folder


def answered(path, request, **options):
    vlm = load(path, device="cpu", **options)
    vlm.weights.model.generation_config.stop_loops = False
    run = vlm.run([request])
    replies = list(run.in_order())
    return vlm.prompt_logits(request), replies[0].text, run.report(replies)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_vl",
        "qwen3",
        "gemma4_e2b",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen2_5_vl", "qwen3_5", "gemma4_12b", "gemma4_31b")),
        pytest.param("gemma3", marks=[pytest.mark.full, pytest.mark.xdist_group("gguf")]),
    ],
)
def test_an_encoder_gives_the_logits_and_text_of_its_folder(tmp_path, monkeypatch, family):
    folder = as_released(family, tmp_path / "folder")
    file = save_encoder(folder, tmp_path / "ComfyUI", encoder_tensors(folder))
    if family == "qwen2_5_vl":  # it has the width of a release, and not the depth
        with pytest.raises(FoveaError, match="cut off"):
            load(file, device="cpu")
        monkeypatch.delitem(load(folder, device="cpu").weights.family.blueprint.depths, 2048)
    images = [] if family in TEXT_ONLY else [noise(288, 256)]
    ask = Request("What is it?", images, system_prompt="Be short.", sampling="greedy", max_tokens=4, max_megapixels=0.1)
    (logits, text, report), (expected_logits, expected, _) = answered(file, ask), answered(folder, ask)
    torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
    assert (text, report["decoder"]) == (expected, "fast")
    assert any("answers text only" in note for note in report["notes"]) == (not images)
    assert local_files([], [file.parent]).models == ["text_encoders/encoder.safetensors"]


@pytest.fixture
def saved(tmp_path):
    """Saves the tiny Qwen3 as an encoder, once `change` has had its tensors."""

    def save(change=lambda state: None, metadata=None, home="ComfyUI"):
        state = encoder_tensors(tiny_checkpoint("qwen3"))
        change(state)
        return save_encoder(tiny_checkpoint("qwen3"), tmp_path / home, state, metadata)

    return save


@pytest.mark.parametrize(
    ("format", "settings", "kept"),
    [
        ("float8_e4m3fn", {}, "fp8"),
        ("int8_tensorwise", {}, "int8"),
        ("int8_tensorwise", {"per_channel": True}, "int8"),
        ("int8_tensorwise", {"per_channel": True, "convrot": True, "convrot_groupsize": 64}, None),
        ("mxfp8", {}, None),
        ("nvfp4", {}, None),
        ("convrot_w4a4", {}, None),
    ],
)
def test_quantised_weights_are_what_comfy_kitchen_unpacks(saved, format, settings, kept):
    expected = []
    file = saved(lambda state: expected.append(quantise_with_kitchen(state, UP, format, **settings)))
    torch.testing.assert_close(
        load(file, device="cpu").weights.model.get_parameter(UP), expected[0], atol=1e-6, rtol=1e-5
    )
    weights = load(file, device="cpu", precision=kept or "int8").weights
    found = weights.model.get_submodule(UP).matrix.dense(torch.float32)
    assert (found - expected[0]).norm() < (1e-6 if kept else 0.01) * expected[0].norm()
    assert any("rounded again" in note for note in weights.notes) == (not kept)


def test_the_older_scaled_fp8_and_a_format_in_the_header_load_alike(saved):
    def quantise(state):
        for key in [key for key in state if key.endswith(("_proj.weight", "embed_tokens.weight"))]:
            quantise_with_kitchen(state, key, "float8_e4m3fn")

    def without_marks(state):
        quantise(state)
        for key in [key for key in state if key.endswith("comfy_quant")]:
            del state[key]

    def older(state):
        without_marks(state)
        state["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
        for key in [key for key in state if key.endswith("weight_scale")]:
            state[key.replace("weight_scale", "scale_weight")] = state.pop(key)
            state[key.replace("weight_scale", "scale_input")] = torch.tensor(3.0)

    def as_bytes(state):
        without_marks(state)
        state[UP] = state[UP].view(torch.uint8)

    header = {
        "_quantization_metadata": json.dumps({"layers": {UP.removesuffix(".weight"): {"format": "float8_e4m3fn"}}})
    }
    ask = Request("Hello", sampling="greedy", max_tokens=3)
    files = saved(quantise), saved(older, home="old"), saved(as_bytes, header, home="header")
    (logits, text, report), *others = (answered(file, ask, precision="fp8") for file in files)
    assert (report["precision"], report["decoder"]) == ("fp8", "fast")
    assert all(torch.equal(other[0], logits) and other[1] == text for other in others)
    torch.testing.assert_close(logits, answered(files[0], ask)[0], rtol=0, atol=1e-3)


def test_a_scale_on_the_inputs_is_folded_into_the_columns(saved):
    expected, factors = [], torch.linspace(0.5, 2, 256)

    def change(state):
        expected.append(quantise_with_kitchen(state, UP, "nvfp4") * factors)
        state[UP.replace("weight", "pre_quant_scale")] = factors

    torch.testing.assert_close(load(saved(change), device="cpu").weights.model.get_parameter(UP), expected[0])


def test_the_encoder_inside_a_whole_checkpoint_is_found(saved):
    file = saved()
    inside = {f"text_encoders.qwen3_4b.transformer.{key}": tensor for key, tensor in load_file(file).items()}
    save_file(inside | {"model.diffusion_model.layers.0.weight": torch.ones(2, 2)}, whole := file.with_stem("whole"))
    assert torch.equal(*(load(path, device="cpu").prompt_logits(Request("Hello")) for path in (file, whole)))


def widened(state, width):
    state["model.embed_tokens.weight"] = torch.zeros(4, width)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.norm.weight"), "layers were cut off"),
        (lambda state: widened(state, 2560), r"cut off \(3 are left\)"),
        (lambda state: widened(state, 3072), "no output head"),
        (lambda state: state.pop("model.layers.1.mlp.down_proj.weight"), "lacks 1 of the model's tensors"),
        (lambda state: state.update({UP: state[UP].to(torch.int8)}), "quantised as I8"),
        (lambda state: state.pop("model.layers.0.self_attn.q_norm.weight"), "not a Qwen2.5"),
    ],
)
def test_a_file_that_cannot_write_is_refused_with_the_reason(saved, change, message):
    with pytest.raises(FoveaError, match=message):
        load(saved(change), device="cpu")


def test_a_truncated_a_base_and_a_stray_file_are_explained(saved, tmp_path):
    file = saved()
    with pytest.raises(FoveaError, match="base model"):
        load(shutil.copy(file, file.with_stem("qwen_3_06b_base")), device="cpu")
    with pytest.raises(FoveaError, match="qwen25_tokenizer"):
        load(shutil.copy(file, tmp_path), device="cpu")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(FoveaError, match="truncated"):
        load(file, device="cpu")
