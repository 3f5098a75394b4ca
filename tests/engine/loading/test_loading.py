"""Checkpoints through the real loader: whole and damaged."""

import gc
import weakref

import pytest
import torch

from fovea_vlm.engine.families.registry import read_decoder
from fovea_vlm.engine.loading import source, streaming, transformers_folder
from fovea_vlm.engine.loading.load import load_weights
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint
from workbench.edited import edited_copy

CPU = torch.device("cpu")
TOKENS = torch.arange(20, 44)[None]


def load(folder, precision="fp32", **options):
    return load_weights(folder, name="tiny", precision=precision, device=CPU, **options)


def logits(weights):
    return weights.model(input_ids=TOKENS).logits


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe", "gemma3", "gemma4_e2b"])
def test_every_tensor_equals_transformers_own_load(family):
    weights = load(tiny_checkpoint(family), "bf16")
    unpatched = type(weights.model).from_pretrained(tiny_checkpoint(family), dtype=torch.bfloat16, use_kernels=False)
    for listing in ("named_parameters", "named_buffers"):
        torch.testing.assert_close(
            dict(getattr(weights.model, listing)()), dict(getattr(unpatched, listing)()), rtol=0, atol=0
        )
    assert weights.model.generation_config.to_diff_dict() == unpatched.generation_config.to_diff_dict()
    assert not hasattr(weights.model.config, "quantization_config") and weights.notes == ()


@pytest.mark.parametrize(("family", "precision"), [("qwen3_vl", "int4"), ("qwen3_5", "bf16"), ("gemma4_26b", "int8")])
def test_the_fast_decoder_finds_its_large_matrices_joined(family, precision):
    weights = load_weights(tiny_checkpoint(family), name=family, precision=precision, device=torch.device("cpu"))
    state = weights.model.get_decoder().state_dict(keep_vars=True)
    places = {
        name: tensor.data_ptr() for name, tensor in state.items() if not name.endswith(("_a.weight", "_b.weight"))
    }
    read_decoder(weights.model, weights.dtype)
    assert [name for name, place in places.items() if state[name].data_ptr() != place] == []


def test_loaders_share_weights_until_the_last_lets_go_or_the_files_change(tmp_path):
    folder = edited_copy("qwen3", tmp_path)
    first = load(folder, "auto")
    assert first.precision == "fp32" and load(folder, "fp32") is first and load(folder, "bf16") is not first
    edited_copy("qwen3", folder, lambda state: state["model.norm.weight"].mul_(2))
    torch.testing.assert_close(logits(load(folder, "auto")), 2 * logits(first))
    gone = weakref.ref(first.model.lm_head)
    del first
    gc.collect()
    assert gone() is None


def test_a_loaded_model_never_reads_its_files_again(tmp_path):
    weights = load(edited_copy("qwen3", tmp_path), "bf16")
    before = logits(weights)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    weights.offload()
    weights.to_device()
    assert torch.equal(logits(weights), before)


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    whole = load(tiny_checkpoint("qwen3"))
    (edited_copy("qwen3", tmp_path) / "model.safetensors").unlink()
    whole.model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert torch.equal(logits(load(tmp_path)), logits(whole))
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FoveaError, match=f"lacks {shard.name}"):
        load(tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"])
def test_a_missing_or_misshapen_weight_is_an_error(tmp_path, precision, key):
    random = torch.get_rng_state()
    for damage in (lambda state: state.pop(key), lambda state: state.update({key: state[key][:-8]})):
        with pytest.raises(FoveaError, match=key):
            load(edited_copy("qwen3", tmp_path, damage), precision)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_missing_expert_is_an_error(tmp_path):
    def drop(state):
        del state[next(key for key in state if "experts.1.up_proj" in key or key.endswith("gate_up_proj"))]

    with pytest.raises(FoveaError, match="Check that it is whole"):
        load(edited_copy("qwen3_5_moe", tmp_path, drop), "int8")


def test_tensors_that_the_model_has_no_place_for_are_reported(tmp_path):
    folder = edited_copy(
        "qwen3", tmp_path, lambda state: state.update({"model.layers.0.lora_A.weight": torch.ones(4, 4)})
    )
    assert "lora_A" in load(folder).notes[0]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(tmp_path, factor):
    def add_head(state):
        state["lm_head.weight"] = factor * state["model.embed_tokens.weight"]

    model = load(edited_copy("qwen3", tmp_path, add_head, tie_word_embeddings=True), "int8").model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    torch.testing.assert_close(model.lm_head.weight[:], factor * model.model.embed_tokens.weight[:])


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", cut_in_half, "truncated"),
        ("model.safetensors", lambda file: file.rename(file.with_name("pytorch_model.bin")), "no other format"),
        ("config.json", cut_in_half, "no usable config.json"),
        ("generation_config.json", cut_in_half, "generation_config.json"),
        ("tokenizer.json", cut_in_half, "tokenizer"),
        ("tokenizer.json", lambda file: file.unlink(), "tokenizer"),
        ("processor_config.json", lambda file: file.unlink(), "processor"),
    ],
)
def test_a_damaged_folder_is_explained(tmp_path, name, damage, message):
    damage(edited_copy("qwen3_vl", tmp_path) / name)
    with pytest.raises(FoveaError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("donor", "name", "part"),
    [("qwen2_5_vl", "processor_config.json", "processor"), ("gemma3", "tokenizer.json", "tokenizer")],
)
def test_another_models_files_are_explained(tmp_path, donor, name, part):
    (edited_copy("qwen3_vl", tmp_path) / name).write_bytes((tiny_checkpoint(donor) / name).read_bytes())
    with pytest.raises(FoveaError, match=f"{part} files in .* belong to another model"):
        load(tmp_path)


def test_a_model_too_large_is_refused_before_any_weight_is_read(tmp_path):
    (edited_copy("qwen3_vl", tmp_path) / "model.safetensors").unlink()
    with pytest.raises(FoveaError, match="Set precision to bf16"):
        load(tmp_path, capacity=plan(tmp_path, "fp32", CPU).needs - 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "home_made", "auto_map": {"AutoConfig": "own.Config"}}, "runs no code"),
        ({"model_type": "mistral"}, "'mistral' model, which Fovea does not run"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantised as 'mxfp4'"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}}, "pip install gptqmodel"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "pip install compressed-tensors"),
        ({"quantization_config": {"load_in_8bit": True}}, "pip install bitsandbytes"),
    ],
)
def test_an_unsupported_model_is_explained(tmp_path, monkeypatch, config, message):
    monkeypatch.setattr(transformers_folder, "find_spec", lambda name: None)
    with pytest.raises(FoveaError, match=message):
        load(edited_copy("qwen3", tmp_path, **config), "auto")


def test_code_and_kernels_named_by_the_config_are_not_used(tmp_path):
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Model")
    edited_copy("qwen3", tmp_path, auto_map=classes, attn_implementation="kernels-community/flash-attn2")
    (tmp_path / "own.py").write_text("raise SystemExit('the folder ran')")
    assert load(tmp_path).model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ValueError])
def test_cancelling_stops_the_load_and_the_next_one_works(tmp_path, stop):
    calls = []

    def watch():
        calls.append(None)
        if len(calls) == 5:
            raise stop

    with pytest.raises(stop):
        load(edited_copy("qwen3", tmp_path), "int8", watch=watch)
    assert len(calls) == 5 and logits(load(tmp_path, "int8")).isfinite().all()


def test_running_out_of_memory_while_loading_is_explained(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fovea_vlm.patches.quantised.quantise.pack", full)
    with pytest.raises(FoveaError, match="ran out of memory while loading"):
        load(edited_copy("qwen3", tmp_path), "int4")


def test_quantising_holds_one_dense_matrix_at_a_time(tmp_path, monkeypatch):
    read, storages, alive = source.Stored.__getitem__, [], []

    def watched(stored, index):
        alive.append(sum(storage() is not None for storage in storages))
        tensor = read(stored, index)
        if tensor.ndim == 2:
            storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(source.Stored, "__getitem__", watched)
    with monkeypatch.context() as uncopied:  # so that the model keeps what was read, and the count shows it
        uncopied.setattr(streaming, "owned", lambda tensor: tensor)
        dense = load(edited_copy("qwen3", tmp_path), "bf16")
    assert max(alive) >= 8
    del dense, storages[:], alive[:]
    load(tmp_path, "int4")
    assert max(alive) <= 1
