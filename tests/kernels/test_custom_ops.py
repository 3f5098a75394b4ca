import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fovea_vlm.errors import FoveaError
from fovea_vlm.kernels.custom_ops import register
from workbench.attention_cases import Cases, error
from workbench.pack import ROOT

register()
ops = torch.ops.fovea


def qkv(dtype=torch.float16, dim=64):
    cases = Cases(0, "cpu", dtype)
    return dict(q=cases.normal(2, 4, 5, dim), k=cases.normal(2, 2, 9, dim), v=cases.normal(2, 2, 9, dim))


def rope_inputs():
    cases = Cases(0, "cpu", torch.bfloat16)
    q, k = cases.normal(2, 5, 4, 64), cases.normal(2, 5, 2, 64)
    return dict(q=q, k=k, cos=cases.normal(5, 64), sin=cases.normal(5, 64))


def test_registering_twice_is_harmless_and_imports_no_triton():
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'tools')!r}); from workbench.pack import load_pack; load_pack();"
        "from fovea_vlm.kernels.custom_ops import register, torch; register(); register();"
        "assert torch.ops.fovea.attention and 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-I", "-c", script], check=True)


ALL = torch.ones(5, 9, dtype=torch.bool)
HOLES = torch.arange(18).view(2, 9) % 4 != 1


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, ALL),
        ({"causal": "top_left", "scale": 1.0}, ALL.tril()),
        ({"causal": "bottom_right"}, ALL.tril(4)),
        ({"causal": "bottom_right", "window": 3}, ALL.tril(4).triu(2)),
        ({"window": 2}, ALL.tril(1).triu(-1)),
        ({"keys": HOLES}, HOLES[:, None, None]),
        ({"spans": torch.tensor([[[2 + row, 99] for row in range(5)]] * 2, dtype=torch.int32)}, ALL.triu(2)),
    ],
)
def test_attention_means_what_sdpa_means(options, seen):
    inputs = qkv()
    expected = sdpa(*(x.double() for x in inputs.values()), seen, scale=options.get("scale"), enable_gqa=True)
    assert error(ops.attention(**inputs, **options), expected.transpose(1, 2)) < 1e-3


def test_a_sink_is_one_more_key_whose_value_is_zero():
    inputs, sinks = qkv(), torch.tensor([0.0, 1, 2, 3])
    q, k, v = (x.double() for x in inputs.values())
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    bias = torch.nn.functional.pad(sinks.double().view(4, 1, 1), (9, 0))
    assert error(ops.attention(**inputs, sinks=sinks), sdpa(q, k, v, bias, enable_gqa=True).transpose(1, 2)) < 1e-3


def test_rope_equals_transformers_text_and_encoder_expressions():
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

    q, k, cos, sin = rope_inputs().values()
    text = qwen.apply_rotary_pos_emb(q, k, cos[None], sin[None], unsqueeze_dim=2)
    assert all(map(torch.equal, ops.qk_rope(q, k, cos, sin, rounding="each"), text))
    encoder = qwen.apply_rotary_pos_emb_vision(q[0], k[0], cos.float(), sin.float())
    assert all(map(torch.equal, ops.qk_rope(q[0], k[0], cos.float(), sin.float()), encoder))


def test_interleaved_rope_turns_neighbours_as_complex_numbers():
    q, k, angles, _ = (x.float() for x in rope_inputs().values())
    angles = angles[:, :32]
    turned = torch.view_as_complex(q.unflatten(-1, (32, 2))) * torch.polar(torch.ones(()), angles)[:, None]
    tables = (table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    torch.testing.assert_close(ops.qk_rope(q, k, *tables, "interleaved")[0], torch.view_as_real(turned).flatten(-2))


def test_schemas_and_fakes_agree_with_the_real_ops():
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(ops.attention, tuple(qkv().values()), {"causal": "top_left"}, test_utils=checks)
    torch.library.opcheck(ops.qk_rope, tuple(rope_inputs().values()), test_utils=checks)


def test_no_tokens_give_empty_results():
    assert ops.attention(**{**qkv(), "q": qkv()["q"][:, :, :0]}).shape == (2, 0, 4, 64)
    q, k, cos, sin = rope_inputs().values()
    assert ops.qk_rope(q[:, :0], k[:, :0], cos[:0], sin[:0])[1].shape == (2, 0, 2, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (qkv(torch.float32), "fp16 or all in bf16.*float32"),
        (qkv(dim=48), "head dim among"),
        ({"q": qkv()["q"][:, :3]}, "multiple of kv_heads"),
        ({"q": qkv()["q"][0]}, r"q as \(batch"),
        ({"v": qkv()["v"][:, :, :8]}, r"k and v as \(batch"),
        ({"k": qkv()["k"].to("meta")}, "one device"),
        ({"scale": 0.0}, "positive scale"),
        ({"causal": "yes"}, "bottom_right.*'yes'"),
        ({"window": 0}, "positive window"),
        ({"spans": torch.zeros(2, 5, 2, dtype=torch.int64)}, "int32 spans"),
        ({"spans": torch.zeros(2, 5, 2, dtype=torch.int32), "window": 3}, "in place of"),
        ({"keys": HOLES[:, :8]}, "bool keys"),
        ({"sinks": torch.zeros(2)}, "sinks"),
    ],
)
def test_attention_says_what_is_wrong(change, message):
    with pytest.raises(FoveaError, match=message):
        ops.attention(**{**qkv(), **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pairing": "split"}, "interleaved"),
        ({"rounding": "never"}, "once"),
        ({"k": torch.zeros(2, 5, 2, 64)}, "one type"),
        ({"k": rope_inputs()["k"][:, :4]}, "differing only in heads"),
        (dict.fromkeys(["cos", "sin"], torch.zeros(4, 64)), "tokens, width"),
        (dict.fromkeys(["cos", "sin"], torch.zeros(5, 66)), "at most dim"),
        (dict.fromkeys(["cos", "sin"], torch.zeros(5, 7)), "even width"),
    ],
)
def test_rope_says_what_is_wrong(change, message):
    with pytest.raises(FoveaError, match=message):
        ops.qk_rope(**{**rope_inputs(), **change})
