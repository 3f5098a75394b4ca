"""Every operation's samples, interpreted and cross-compiled."""

from pkgutil import iter_modules

import pytest
import torch

from fovea_vlm.kernels import reference
from fovea_vlm.kernels.dispatch import triton_namesake
from fovea_vlm.kernels.profiles.matmul_tiles import has_e4m3
from workbench.cross_compile import compile_for, cross_compiled, gpu_named
from workbench.interpreter import interpreted
from workbench.kernel_samples import MODULES, mismatches, samples_of


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def test_every_reference_has_samples():
    sampled = {each.__module__ for module in MODULES for each, _ in samples_of(module, "cpu", torch.float32)}
    # Many-query attention returns its result, and has tests of its own.
    expected = {module.name for module in iter_modules(reference.__path__)} - {"attention"}
    assert {name.rpartition(".")[2] for name in sampled} == expected


@pytest.mark.xdist_group("interpreter")
@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize(
    ("dtype", "release"), [(torch.bfloat16, "installed"), (torch.float32, "installed"), full(torch.float16, "oldest")]
)
@interpreted
def test_kernels_match_their_references(module, dtype, release):
    assert not (found := mismatches(module, "cpu", dtype)), found


@pytest.mark.xdist_group("cross_compile")
@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize(
    ("arch", "release"),
    [("gfx1201", "oldest"), ("sm_120", "installed"), full("gfx942", "installed"), full("sm_75", "oldest")],
)
@cross_compiled
def test_kernels_compile_and_fit(module, arch, release):
    if module == "norm_linear" and not has_e4m3(gpu_named(arch)):
        return
    for operation, arguments in samples_of(module, "cpu", torch.bfloat16 if gpu_named(arch).bf16 else torch.float16):
        binaries = compile_for(arch, triton_namesake(operation), *arguments)
        assert binaries, f"{operation.__name__} launched nothing"
        for binary in binaries:
            binary.check_limits()
