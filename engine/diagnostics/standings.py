"""Which backends lead in the report of `compare_backends`, and that report as a table."""

from typing import Any, NamedTuple

_TOO_CLOSE = 0.03  # of the best figure

Results = dict[str, dict[str, Any]]  # by backend


class Measure(NamedTuple):
    key: str
    title: str
    better: str
    style: str
    phase: str = ""  # whose attention kernels it times


MEASURES = (
    Measure("vision_ms", "Vision, ms", "lower", "{:,.1f}", "vision"),
    Measure("prefill_ms", "Prefill, ms", "lower", "{:,.1f}", "prefill"),
    Measure("tokens_per_second", "Decode, tokens/s", "higher", "{:,.1f}", "decode"),
    Measure("peak_vram_gib", "Peak VRAM, GiB", "lower", "{:.2f}"),
    Measure("error", "Relative logit error", "lower", "{:.1e}"),
)


def values_of(results: Results, measure: Measure) -> dict[str, float]:
    return {name: result[measure.key] for name, result in results.items() if result.get(measure.key) is not None}


def leaders(results: Results, measure: Measure) -> list[str]:
    """The best backend and all that cannot be told from it. Errors have none: the reference's is 0 by definition."""
    values = values_of(results, measure)
    if len(values) < 2 or measure.key == "error":
        return []
    best = (min if measure.better == "lower" else max)(values, key=values.__getitem__)

    def runs(name: str) -> list[float]:
        return list(results[name].get("ranges", {}).get(measure.key, [values[name]]))

    def kernels(name: str) -> set[str]:
        return set(results[name].get("attention", {}).get(measure.phase, ()))

    # Backends that ran the best one's kernels differ from it by noise alone.
    alike = [name for name in values if name == best or (kernels(name) and kernels(name) == kernels(best))]
    noise = [figure for name in alike for figure in runs(name)]
    return [
        name
        for name, value in values.items()
        if abs(value - values[best]) <= _TOO_CLOSE * values[best]
        or (min(runs(name)) <= max(noise) and min(noise) <= max(runs(name)))
    ]


def cells(results: Results, measure: Measure) -> dict[str, str]:
    ahead = leaders(results, measure)
    marks = dict.fromkeys(ahead, " best" if len(ahead) == 1 else " tie")
    return {
        name: measure.style.format(value) + marks.get(name, "") for name, value in values_of(results, measure).items()
    }


def table(results: Results) -> list[list[str]]:
    """The heads, then a row for each backend that ran."""
    columns = {measure.title: column for measure in MEASURES if (column := cells(results, measure))}
    ran = [name for name, result in results.items() if "not_run" not in result]
    return [["Backend", *columns], *([name, *(column.get(name, "") for column in columns.values())] for name in ran)]
