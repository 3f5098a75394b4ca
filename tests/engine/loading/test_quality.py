"""A short form of benchmarks/quality.py."""

import pytest

from workbench.pack import ROOT


@pytest.mark.full
@pytest.mark.hub
def test_int8_and_int4_are_no_worse_than_bitsandbytes(monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import quality

    found = quality.measure(quality.MODELS[0], count=2)
    assert found["fp32 (noise floor)"]["kl"] < found["int8"]["kl"] <= found["bitsandbytes 8-bit"]["kl"]
    assert found["int4"]["kl"] <= found["bitsandbytes NF4"]["kl"]
