import os

import pytest

from workbench.offline import use_bundle
from workbench.pack import load_pack

# ComfyUI's allocator, which is stricter about CUDA graphs than torch's default.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
if "PYTEST_XDIST_WORKER" in os.environ:  # or each worker starts a thread for every core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
use_bundle()
load_pack()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole matrices instead of a seeded sample")


def pytest_collection_modifyitems(config, items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("whole_gpu") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run it without -n"))
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="runs with --full"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and getattr(call.excinfo.value, "winerror", None) == 1314:  # ERROR_PRIVILEGE_NOT_HELD
        reason = "Windows makes links only for an administrator or in Developer Mode"
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report
