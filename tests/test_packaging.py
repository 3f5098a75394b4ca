"""What is declared in several places agrees, and an old ComfyUI gets nodes that say what to do."""

import sys
from types import SimpleNamespace

import pytest
import tomllib

import fovea_vlm
from fovea_vlm.nodes import versions
from fovea_vlm.version import VERSION
from workbench.environment import OLDEST
from workbench.pack import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_the_declarations_agree():
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    requirements = [text for line in lines if (text := line.partition("#")[0].strip())]
    assert requirements == PROJECT["project"]["dependencies"] and PROJECT["project"]["version"] == VERSION
    for package, oldest in versions.OLDEST_LIBRARIES.items():
        assert f"{package}>={oldest}" in requirements and f"{package}=={oldest}.0" in OLDEST
    assert PROJECT["tool"]["comfy"]["requires-comfyui"] == f">={versions.OLDEST_COMFYUI}"


def test_ray_is_an_extra_that_the_checks_meet():
    from importlib.metadata import version

    from packaging.requirements import Requirement

    (ray,) = map(Requirement, PROJECT["project"]["optional-dependencies"]["ray"])
    assert ray.extras == {"data"} and version(ray.name) in ray.specifier
    assert ray.name not in {Requirement(each).name for each in PROJECT["project"]["dependencies"]}


def test_nothing_that_is_installed_asks_for_torch_or_triton():
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    needed, waiting = set(), list(PROJECT["project"]["dependencies"])
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.name not in needed and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            needed.add(requirement.name)
            waiting += requires(requirement.name) or []
    assert "tokenizers" in needed
    assert not [name for name in needed if name.startswith(("torch", "triton", "sageattention"))]


@pytest.mark.parametrize(
    ("version", "old"), [("0.3.64", True), ("0.29.9", True), ("0.30.0", False), ("0.100.0", False)]
)
def test_an_old_comfyui_gets_notices(monkeypatch, version, old):
    monkeypatch.setitem(sys.modules, "comfyui_version", SimpleNamespace(__version__=version))
    assert hasattr(fovea_vlm, "NODE_CLASS_MAPPINGS") == old
    if old:
        with pytest.raises(RuntimeError, match=f"this is {version}. Update ComfyUI"):
            fovea_vlm.NODE_CLASS_MAPPINGS["FoveaGenerate"]().refuse(prompt="any input")


@pytest.mark.parametrize(
    ("module", "version", "old"),
    [
        ("transformers", "4.57.1", True),
        ("transformers", "5.9.0", True),
        ("transformers", "5.17.0", False),
        ("transformers", "6.0.0.dev0", False),
        ("huggingface_hub", "1.30.0", True),
        ("huggingface_hub", "1.31.0", False),
    ],
)
def test_an_old_library_is_named(monkeypatch, module, version, old):
    monkeypatch.setattr(f"{module}.__version__", version)
    assert (f"this is {version}. Stop ComfyUI" in (versions.library_problem() or "")) == old
