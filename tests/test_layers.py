"""Imports go one way, all relative, and loading the pack in ComfyUI brings in nothing heavy."""

import ast
import re

import pytest

from workbench.pack import ROOT

LAYERS = ["nodes", "engine", "patches", "kernels"]
ENGINE = [
    "tasks",
    "diagnostics",
    "vlm",
    "runtime",
    "chat",
    "loading",
    "hub",
    "families",
    "decoder",
    "media",
    "limits",
    "request",
    "cancellation",
    "note_log",
    "__init__",
]
SOURCES = sorted([*ROOT.glob("*.py"), *(file for layer in LAYERS for file in (ROOT / layer).rglob("*.py"))])
COMFYUI = {"comfy", "comfy_api", "comfy_execution", "comfy_extras", "comfyui_version", "folder_paths", "server"}


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


def statements(node, at_import_only):
    for child in ast.iter_child_nodes(node):
        deferred = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) or (
            isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        )
        if not (deferred and at_import_only):
            yield child
            yield from statements(child, at_import_only)


def imports(file, at_import_only=False):
    """The pack's own files that a file imports, and the dotted names of all else."""
    own, foreign = set(), set()
    for node in statements(ast.parse(file.read_text(encoding="utf-8")), at_import_only):
        if isinstance(node, ast.Import):
            foreign.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            foreign.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                guesses = [base / f"{alias.name}.py", base / alias.name / "__init__.py", base / "__init__.py"]
                own.add(next(guess for guess in [*guesses, base.with_suffix(".py")] if guess.is_file()))
    return own, foreign


def packages(names):
    return {name.partition(".")[0] for name in names}


def depth(file):
    top, inner, *_ = *file.relative_to(ROOT).with_suffix("").parts, ""
    if top not in LAYERS:
        return -1 if top == "__init__" else 0.5 if top.startswith("cli") else len(LAYERS), 0
    return LAYERS.index(top), ENGINE.index(inner) if top == "engine" else 0


def test_imports_go_one_way():
    upward = [(name_of(file), name_of(own)) for file in SOURCES for own in imports(file)[0] if depth(own) < depth(file)]
    assert not upward


@pytest.mark.parametrize(
    ("forbidden", "within", "except_in"),
    [
        ({"fovea_vlm", "workbench", *LAYERS}, "", ()),  # the pack's own name depends on its folder
        (COMFYUI, "", ("nodes.",)),
        ({"triton"}, "", ("kernels.triton.", "kernels.gluon.", "kernels.profiles.gpu", "engine.diagnostics.doctor")),
        ({"ray", "pyarrow"}, "", ("engine.tasks.ray_",)),
        ({"transformers"}, ("kernels.", "engine.decoder."), ()),
        ({"pip", "pickle"}, "", ()),
        ({"subprocess"}, "", ("kernels.gluon.fmha.trial",)),
    ],
)
def test_foreign_imports_stay_where_they_belong(forbidden, within, except_in):
    files = [file for file in SOURCES if name_of(file).startswith(within) and not name_of(file).startswith(except_in)]
    assert files
    assert not {name_of(file): found for file in files if (found := packages(imports(file)[1]) & forbidden)}


def test_no_node_can_reach_ray():
    reached, waiting = set(), list((ROOT / "nodes").rglob("*.py"))
    while waiting:
        if (file := waiting.pop()) not in reached:
            reached.add(file)
            waiting += imports(file)[0]
    assert ROOT / "engine" / "tasks" / "dataset.py" in reached
    assert not [name_of(file) for file in reached if "ray" in packages(imports(file)[1])]


def test_only_the_families_tell_models_apart():
    def compared(file):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        printed = {id(node.value) for node in nodes if isinstance(node, ast.FormattedValue)}
        return any(getattr(node, "attr", "") == "model_type" and id(node) not in printed for node in nodes)

    assert {file.parent.name for file in SOURCES if compared(file)} == {"families"}


def test_private_names_of_transformers_stay_in_one_file():
    documented = ("modeling_outputs", "video_utils", "quantizers", "utils.quantization_config")

    def private(file):
        inner = [name.split(".")[1:-1] for name in imports(file)[1] if name.startswith("transformers.")]
        reached = re.findall(r"\b_(?:supports_|can_set_|attn_impl|from_config|apply_gate)", file.read_text("utf-8"))
        return reached or [path for path in inner if path and ".".join(path) not in documented]

    assert [name_of(file) for file in SOURCES if private(file)] == ["patches.transformers_internals"]


def test_what_comfyui_loads_imports_nothing_heavy():
    loaded, waiting = {}, [ROOT / "__init__.py", ROOT / "nodes" / "extension.py"]
    while waiting:
        file = waiting.pop()
        if file not in loaded:
            own, loaded[file] = imports(file, at_import_only=True)
            waiting += own
    assert ROOT / "kernels" / "custom_ops.py" in loaded
    heavy = {"triton", "transformers", "huggingface_hub", "llguidance", "sageattention"}
    assert not {name_of(file): found for file, names in loaded.items() if (found := packages(names) & heavy)}
