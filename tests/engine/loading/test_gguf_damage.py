"""Whatever a header says, the answer is a plan or a clear error, and no weight is read for it."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from fovea_vlm.engine.hub.gguf_header import read_header
from fovea_vlm.engine.hub.model_files import local_files
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.errors import FoveaError
from workbench.gguf_files import finished, quantised, tiny_ggufs

pytestmark = pytest.mark.xdist_group("gguf")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return quantised(tiny_ggufs(["llama"])["llama"].model, "Q3_K_M")


def written(path, architecture, fill=lambda writer: None):
    writer = gguf.GGUFWriter(path, architecture)
    fill(writer)
    return finished(writer, path)


@pytest.mark.parametrize("seed", range(20))
def test_any_header_that_gguf_writes_is_read_as_gguf_reads_it(tmp_path, seed):
    draw = random.Random(seed)
    makers = {
        "STRING": lambda: "".join(draw.choices("ab é猫\n", k=draw.randint(1, 9))),
        "BOOL": lambda: draw.random() < 0.5,
        **{f"FLOAT{bits}": draw.random for bits in (32, 64)},
        **{f"UINT{bits}": lambda bits=bits: draw.getrandbits(bits) for bits in (8, 16, 32, 64)},
        **{f"INT{bits}": lambda bits=bits: draw.getrandbits(bits) - 2 ** (bits - 1) for bits in (8, 16, 32, 64)},
    }

    def fill(writer):
        writer.add_custom_alignment(draw.choice([8, 32, 256]))
        for name, make in makers.items():
            kind = gguf.GGUFValueType[name]
            writer.add_key_value(f"one.{name}", make(), kind)
            writer.add_key_value(name, [make() for _ in range(draw.randint(1, 5))], gguf.GGUFValueType.ARRAY, kind)
        for index in range(draw.randint(1, 4)):
            shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 4))]
            writer.add_tensor(f"t{index}", np.ones(shape, draw.choice([np.float16, np.float32])))

    file = written(tmp_path / "any.gguf", "llama", fill)
    header, reader = read_header(file), gguf.GGUFReader(file)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert header.tensors == {
        tensor.name: (file, tensor.data_offset, tensor.data.shape, tensor.tensor_type) for tensor in reader.tensors
    }


def test_a_damaged_header_gives_a_plan_or_a_clear_error(model, tmp_path, request):
    whole, file = model.read_bytes(), tmp_path / "damaged.gguf"
    length = min(place.start for place in read_header(model).tensors.values())
    draw, refused, rounds = random.Random(0), 0, 1000 if request.config.getoption("--full") else 100
    for _ in range(rounds):
        damaged = bytearray(whole)
        # Most of a header is the vocabulary, so its two ends get the same attention.
        place = draw.choice([draw.randrange(1200), draw.randrange(length), length - 1 - draw.randrange(1600)])
        patch = draw.choice([draw.randbytes(1), bytes(4), b"\xff" * 8, struct.pack("<I", 2**20)])
        damaged[place : place + len(patch)] = patch
        file.write_bytes(damaged)
        local_files([tmp_path])
        try:
            plan(file, "auto", CPU)
        except FoveaError as error:
            refused += 1
            assert file.name in str(error) or "This model needs" in str(error)
    assert rounds / 2 < refused < rounds


def test_a_file_cut_anywhere_is_called_truncated(model, tmp_path):
    whole, file = model.read_bytes(), tmp_path / "cut.gguf"
    for length in (0, 3, 20, 500, 20_000, *random.Random(0).sample(range(len(whole) - 32), 10)):
        file.write_bytes(whole[:length])
        with pytest.raises(FoveaError, match="truncated or damaged"):
            plan(file, "auto", CPU)


@pytest.mark.parametrize(
    "claim",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 0, 2**40),
        struct.pack("<QQQ", 0, 1, 2**30),
        struct.pack("<QQQcIIQ", 0, 1, 1, b"k", 9, 8, 2**27),
        struct.pack("<QQQcI", 1, 0, 1, b"t", 2**31),
    ],
    ids=["tensors", "keys", "key length", "strings", "axes"],
)
def test_absurd_counts_are_refused_without_being_followed(tmp_path, claim):
    with open(file := tmp_path / "absurd.gguf", "wb") as output:
        output.write(b"GGUF" + struct.pack("<I", 3) + claim)
        output.truncate(2**31)  # long enough for the claims to pass for true
    tracemalloc.start()
    try:
        with pytest.raises(FoveaError, match=r"claims a count|past its end"):
            read_header(file)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("flux", "diffusion model"), ("qwen_image", "diffusion model"), ("t5encoder", "architecture 't5encoder'")],
)
def test_other_peoples_ggufs_are_explained_and_not_listed(tmp_path, architecture, message):
    with pytest.raises(FoveaError, match=message):
        plan(written(tmp_path / "other.gguf", architecture), "auto", CPU)
    assert local_files([tmp_path]).models == []
