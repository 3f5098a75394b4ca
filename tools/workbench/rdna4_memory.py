"""The simulated GPU's memories. They refuse what a real one would let pass in silence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

WAVE = 32


class Fault(Exception):
    """The kernel did something whose result on a GPU would be undefined."""


class DeviceMemory:
    """CPU tensors, at their own addresses. Only their elements may be touched, not what their strides step over."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for tensor in tensors:
            storage, size = tensor.untyped_storage(), tensor.element_size()
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            _, owned = self._storages.setdefault(storage.data_ptr(), (data, np.zeros(len(data), bool)))
            if tensor.numel():
                strides = [stride * size for stride in tensor.stride()]
                first = owned[int(tensor.storage_offset()) * size :]
                np.lib.stride_tricks.as_strided(first, (*tensor.shape, size), (*strides, 1))[...] = True

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        data, places = self._find(addresses, size)
        return data[places]

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        data, places = self._find(addresses, values.shape[1])
        data[places] = values

    def _find(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        for base, (data, owned) in self._storages.items():
            places = _bytes_at(addresses, size) - base
            if ((places >= 0) & (places < len(data))).all() and owned[places].all():
                if (addresses % min(size, 4)).any():
                    raise Fault("a misaligned access to a tensor")
                return data, places
        raise Fault("an access outside the tensors")


class Lds:
    """One workgroup's shared memory, with a race detector.

    Between two barriers the waves may run in any order. So if a byte that one wave writes is also read, or given
    another value, by a second wave, some order gives a wrong result. That covers every schedule in one run.
    """

    def __init__(self, size: int, lanes: int) -> None:
        self._data, self._filled = np.zeros(size, np.uint8), np.zeros(size, bool)
        self._readers, self._writers = np.zeros((2, size), np.uint32)  # a bit for each wave, since the last barrier
        self._own = (1 << np.arange(lanes) // WAVE).astype(np.uint32)[:, None]

    def barrier(self) -> None:
        self._readers[:] = self._writers[:] = 0

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        places = self._find(addresses, size)
        if (self._writers[places] & ~self._own).any():
            raise Fault("a race: one wave reads LDS that another has written since the last barrier")
        if not self._filled[places].all():
            raise Fault("a read of LDS that nothing has written")
        self._mark(self._readers, places)
        return self._data[places]

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        places = self._find(addresses, values.shape[1])
        if (self._readers[places] & ~self._own).any():
            raise Fault("a race: one wave writes LDS that another has read since the last barrier")
        overwritten = ((self._writers[places] & ~self._own) != 0) & (self._data[places] != values)
        self._data[places], self._filled[places] = values, True
        if overwritten.any() or (self._data[places] != values).any():
            raise Fault("a race: two lanes write different values to one place in LDS")
        self._mark(self._writers, places)

    def _mark(self, waves: np.ndarray, places: np.ndarray) -> None:
        for wave, touched in enumerate(places.reshape(len(places) // WAVE, -1)):
            waves[touched] |= 1 << wave

    def _find(self, addresses: np.ndarray, size: int) -> np.ndarray:
        places = _bytes_at(addresses, size)
        if places.min() < 0 or places.max() >= len(self._data):
            raise Fault("an access outside the workgroup's LDS")
        if (addresses % size).any():
            raise Fault("a misaligned access to LDS")
        return places


def _bytes_at(addresses: np.ndarray, size: int) -> np.ndarray:
    return addresses.astype(np.int64).reshape(-1, 1) + np.arange(size)
