import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fovea_vlm.kernels.preload import preload_torch_kernels


def test_it_launches_the_self_checks_operations_and_nothing_of_cublas():
    seen = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*arguments, **keywords or {})

    generator = torch.get_rng_state()
    with Recording():
        preload_torch_kernels.__wrapped__(torch.device("cpu"), torch.bfloat16)
    assert seen >= {"linalg_vector_norm", "topk", "embedding", "rsqrt", "__lshift__"}
    assert not seen & {"mm", "bmm", "addmm", "mv", "matmul", "linear", "einsum"}
    assert torch.equal(torch.get_rng_state(), generator)
