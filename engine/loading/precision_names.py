"""The values of `precision`, importable without transformers."""

PRECISIONS = ("auto", "bf16", "fp16", "fp32", "int8", "int4", "fp8")
