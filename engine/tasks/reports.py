"""The model's part of a report, where there were several runs or none."""

from collections.abc import Sequence
from typing import Any

Report = dict[str, Any]
_COUNTED = "attention", "seconds", "speculation", "reused_features", "reused_tokens"


def merged(reports: Sequence[Report]) -> Report:
    """Counts and seconds are added up. Where runs differ in a name, such as the device's, all are given."""
    # A run in which every file was damaged used no graph, and must not seem to have fallen back.
    ran = [report for report in reports if report["attention"]["prefill"]] or reports
    whole = {key: _merged([report[key] for report in ran], key in _COUNTED) for key in ran[0]}
    tokens = sum(report["tokens_per_second"] * report["seconds"]["decode"] for report in ran)
    seconds = whole["seconds"]["decode"]
    return whole | {
        "notes": _merged([report["notes"] for report in reports], False),
        "tokens_per_second": round(tokens / seconds, 1) if seconds else 0.0,
    }


def without_a_model(model: str) -> Report:
    """Scripts find the same keys as after any other run."""
    return {
        "model": model,
        **dict.fromkeys(("lora", "device", "precision", "decoder")),
        "graph": False,
        "batch_size": 0,
        "attention": {"requested": None, "vision": {}, "prefill": {}, "decode": {}, "designs": {}},
        "kernels": {},
        "host_weights_gib": 0.0,
        "reused_features": 0,
        "reused_tokens": 0,
        "speculation": {"method": None, "drafted": 0, "accepted": 0},
        "seconds": dict.fromkeys(("prepare", "vision", "prefill", "setup", "decode", "total"), 0.0),
        "tokens_per_second": 0.0,
    }


def _merged(values: list[Any], counted: bool) -> Any:
    values = [value for value in values if value is not None]
    match values:
        case []:
            return None
        case [dict(), *_]:
            keys = dict.fromkeys(key for value in values for key in value)
            return {key: _merged([value.get(key) for value in values], counted) for key in keys}
        case [list(), *_]:
            return list(dict.fromkeys(item for value in values for item in value))
        case [str(), *_]:
            return ", ".join(dict.fromkeys(name for value in values for name in value.split(", ")))
        case [bool(), *_]:
            return all(values)
    return round(sum(values), 4) if counted else max(values)
