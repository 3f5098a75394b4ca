"""What `auto` chooses for released models on GPUs of each size, from config.json alone."""

import json
from types import SimpleNamespace

import pytest
import torch

from fovea_vlm.engine.loading import pinned, precision
from fovea_vlm.engine.loading.devices import capacity_of, resolve_device
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.engine.loading.weights import Weights
from fovea_vlm.engine.vlm import Vlm
from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.profiles.gpu import Gpu
from fovea_vlm.patches.quantised.weights import HostTable
from workbench.checkpoints.architectures import RELEASES
from workbench.checkpoints.build import tiny

GPU = torch.device("cuda", 0)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    def make(release, gib, asked="auto", arch="sm_86", ram=0, **config):
        monkeypatch.setattr(precision, "pinnable_bytes", lambda: int(ram * 2**30))
        gpu = Gpu("nvidia", arch, "the GPU") if arch else Gpu("cpu", "", "CPU")
        monkeypatch.setattr(precision, "describe", lambda _: gpu)
        (tmp_path / "config.json").write_text(json.dumps(RELEASES[release] | config))
        return plan(tmp_path, asked, GPU if arch else torch.device("cpu"), int(gib * 2**30))

    return make


# ComfyUI keeps up to 0.7 GiB of a GPU for itself.
@pytest.mark.parametrize(("gib", "expected"), [(23.3, "bf16"), (11.3, "int8"), (7.3, "int4")])
def test_auto_takes_the_best_that_fits_and_says_so(planned, gib, expected):
    chosen = planned("Qwen3-VL-8B", gib)
    assert chosen.precision == expected
    assert any(f"auto chose {expected}" in note for note in chosen.notes) == (expected != "bf16")


@pytest.mark.parametrize(("gib", "expected"), [(32, "fp32"), (12, "bf16")])
def test_the_cpu_gets_fp32_when_it_fits(planned, gib, expected):
    assert planned("Qwen3-VL-4B", gib, arch="").precision == expected


def test_a_refusal_names_a_precision_or_a_model_that_fits(planned):
    with pytest.raises(FoveaError, match=r"needs 17\.\d GiB in bf16.*Set precision to int8"):
        planned("Qwen3-VL-8B", 11.3, "bf16")
    for name, gib in precision.SMALLER_MODELS.items():
        with pytest.raises(FoveaError, match=f"{name}-Instruct fits"):
            planned("Qwen3-VL-30B-A3B", gib)
        assert planned(name, gib).precision == "int4"


def test_what_fits_is_never_offloaded(planned):
    assert not any(planned("Qwen3-VL-8B", gib, ram=64).offload.weights for gib in (23.3, 7.3, 6.35))


def test_experts_go_to_the_host_first_and_other_layers_after_them(planned):
    near, short, tight = (planned("Qwen3-VL-30B-A3B", gib, ram=64) for gib in (17.3, 11.3, 3))
    assert (near.precision, near.bits["lm_head.weight"]) == ("int4", 8)
    assert 2**31 < near.offload.expert_bytes < 2**32 and not near.offload.layer_bytes
    assert len(short.offload.weights) == 2 * 48 and not short.offload.layer_bytes
    assert tight.offload.weights > short.offload.weights and tight.needs <= 3 * 2**30
    assert "15.5 GiB of its weights stay in host memory" in short.notes[1] and "8B-Instruct would fit" in short.notes[1]


def test_a_dense_model_gives_up_no_more_than_it_must(planned):
    chosen = planned("gemma-4-31B", 15.3, ram=64)
    assert 0 <= chosen.spare_bytes < chosen.offload.staging_bytes and "Every token reads" in chosen.notes[1]


def test_little_pinned_memory_leaves_more_experts_on_the_gpu_and_less_is_refused(planned):
    chosen = planned("Qwen3-VL-30B-A3B", 11.3, ram=12.8)
    assert 12.4 < chosen.host_bytes / 2**30 <= 12.8 and not chosen.offload.layer_bytes
    with pytest.raises(
        FoveaError, match=r"rest would take 7\.\d GiB of pinned host memory, and 6\.4.*8B-Instruct fits"
    ):
        planned("Qwen3-VL-30B-A3B", 11.3, ram=6.4)


def test_only_the_smallest_precision_is_offloaded(planned):
    assert planned("Qwen3-VL-30B-A3B", 11.3, "int4", ram=64).offload.weights
    with pytest.raises(FoveaError, match="Set precision to auto, which keeps part of it in host memory"):
        planned("Qwen3-VL-30B-A3B", 11.3, "int8", ram=64)
    with pytest.raises(FoveaError, match="smaller model"):
        planned("Qwen3-VL-30B-A3B", 11.3, arch="", ram=64)


@pytest.mark.parametrize(("platform", "free", "expected"), [("linux", 28, 26), ("win32", 28, 12.8), ("win32", 8, 6)])
def test_pinned_memory_is_bounded_by_free_ram_and_by_windows(monkeypatch, platform, free, expected):
    monkeypatch.setattr(pinned, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(pinned.psutil, "virtual_memory", lambda: SimpleNamespace(total=32 << 30, available=free << 30))
    assert pinned.pinnable_bytes() / 2**30 == pytest.approx(expected)


def test_a_gpu_without_bf16_gets_a_safe_type(planned):
    assert planned("Qwen3-VL-4B", 15, arch="sm_75").dtype == torch.float16
    gemma = planned("gemma-3-4b", 15, arch="sm_75")
    assert (gemma.precision, gemma.dtype) == ("int8", torch.float32)
    with pytest.raises(FoveaError, match="no bf16"):
        planned("Qwen3-VL-4B", 15, "bf16", arch="sm_75")


def test_gemma_in_fp16_is_refused(planned):
    with pytest.raises(FoveaError, match="overflow in fp16"):
        planned("gemma-4-E4B", 80, "fp16")


def test_per_layer_embeddings_leave_the_gpu_before_precision_drops(planned):
    roomy, short = planned("gemma-4-E4B", 23.3), planned("gemma-4-E4B", 11.3)
    assert (len(roomy.host_tables), len(short.host_tables), short.precision) == (0, 1, "bf16")
    assert roomy.nbytes - short.nbytes == 262144 * 42 * 256 * 2


def test_untied_embeddings_leave_the_gpu_only_in_int4(planned):
    assert not planned("Qwen3-VL-8B", 7.3).host_tables
    assert planned("Qwen3-VL-8B", 6.75).host_tables == {"model.language_model.embed_tokens.weight"}
    with pytest.raises(FoveaError, match="smaller model"):
        planned("Qwen3-VL-4B", 4)  # its table is also its head


def test_the_8b_model_fits_an_8_gb_gpu_under_windows_with_a_smaller_head(planned):
    chosen = planned("Qwen3-VL-8B", 6.35)
    assert chosen.bits["lm_head.weight"] == 4 and any("output head has 4 bits" in note for note in chosen.notes)
    assert planned("Qwen3-VL-8B", 6.75).bits["lm_head.weight"] == 8


def test_an_intel_gpu_is_found_and_sized_by_its_own_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda _: (11 * 2**30, 12 * 2**30))
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda _: 2**20)
    assert resolve_device("auto") == resolve_device("gpu:0") == torch.device("xpu", 0)
    assert capacity_of(resolve_device("auto")) == 11 * 2**30 + 2**20


def test_a_table_on_the_host_serves_its_module_and_does_not_move():
    module, tokens = torch.nn.Embedding(5, 3), torch.tensor([[4, 0, 4]])
    expected, table = module(tokens), module.weight.detach()
    del module.weight
    module.weight = HostTable(table)
    assert torch.equal(module.to("meta")(tokens), expected)


def test_the_report_counts_a_table_on_the_host():
    model, processor = tiny("qwen3")
    table = model.get_input_embeddings()
    stored = table.weight.detach().repeat(64, 1)
    del table.weight
    table.weight = HostTable(stored)
    vlm = Vlm(Weights(model, processor, name="tiny", precision="bf16", device=torch.device("cpu")))
    assert vlm.run([]).report()["host_weights_gib"] == round(stored.nbytes / 2**30, 3) > 0


def test_an_fp8_checkpoint_keeps_its_size(planned):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert planned("Qwen3-VL-8B", 80, quantization_config=settings).precision == "fp8"
    assert planned("Qwen3-VL-8B", 7.3, quantization_config=settings).precision == "int4"


def test_an_unknown_precision_is_refused(planned):
    with pytest.raises(FoveaError, match="auto, bf16, fp16, fp32, int8, int4, fp8"):
        planned("Qwen3-VL-4B", 80, "nf4")


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert [str(resolve_device(name)) for name in ("auto", "gpu:0", "cpu")] == ["cuda:1", "cuda:0", "cpu"]
    for name in ("gpu:2", "gpu:-1", "cuda", ""):
        with pytest.raises(FoveaError, match="auto, cpu, gpu:0, gpu:1"):
            resolve_device(name)
