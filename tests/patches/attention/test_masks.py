import pytest
import torch

from fovea_vlm.patches.attention.masks import PackedSight, causal_mask, examine

CPU = torch.device("cpu")


def causal(queries=12, keys=12):
    return causal_mask(queries, keys, CPU).repeat(2, 1, 1, 1)


def without(mask, *index):
    mask[index] = False
    return mask


def image_block():
    mask = causal().triu(-3)
    mask[0, 0, 2:9, 2:9] = True
    return mask


def key_padding(*absent):
    return without(torch.ones(2, 1, 1, 12, dtype=torch.bool), 1, 0, 0, list(absent)).expand(2, 1, 12, 12)


ALL = slice(None)
CASES = {
    "everything": (torch.ones(2, 1, 7, 12, dtype=torch.bool), "none"),
    "causal": (causal(), "causal"),
    "causal over a cache": (causal(7, 300), "causal"),
    "causal into an empty buffer": (torch.ones(2, 1, 7, 12, dtype=torch.bool).tril(), "spans"),
    "window": (causal().triu(-3), "spans"),
    "left padding, whose rows see nothing": (without(causal(), 1, 0, ALL, slice(5)), "spans"),
    "two-way image block": (image_block(), "spans"),
    "padding at the end of a vision encoder's patches": (key_padding(9, 10, 11), "spans"),
    "padding at the end of each row of a tile": (key_padding(3, 7, 11), "holes"),
    "one mask for the whole batch": (causal().triu(-3)[:1], "spans"),
    "a key hidden from one query only": (without(causal(), 0, 0, 8, 4), "dense"),
    "a mask for each head": (causal().repeat(1, 3, 1, 1), "dense"),
}


def rebuilt(sight, queries, keys):
    return sight.mask.visible(torch.arange(queries), queries, keys).expand(2, -1, -1)


@pytest.mark.parametrize(("mask", "kind"), CASES.values(), ids=CASES)
def test_a_mask_gets_its_simplest_exact_description(mask, kind):
    sight = examine(mask, 2, *mask.shape[2:])
    assert sight.kind == kind
    if kind != "dense":
        assert torch.equal(rebuilt(sight, *mask.shape[2:]), mask[:, 0].expand(2, -1, -1))


def test_a_random_mask_is_described_exactly_or_not_at_all():
    generator = torch.Generator().manual_seed(0)
    kinds = set()
    for trial in range(600):
        queries, keys = 1 + trial % 3, 2 + trial % 4
        mask = torch.rand(2, 1, queries, keys, generator=generator) < (0.4, 0.7, 0.95, 0.6, 0.8)[trial % 5]
        sight = examine(mask, 2, queries, keys)
        kinds.add(sight.kind)
        assert sight.kind == "dense" or torch.equal(rebuilt(sight, queries, keys), mask[:, 0])
    assert kinds >= {"none", "spans", "holes", "dense"}


def test_packed_segments_see_only_themselves_and_are_batched_by_length():
    lengths = [4, 300, 2, 4]
    sight = PackedSight(torch.tensor([0, 4, 304, 306, 310], dtype=torch.int32), 310, CPU)
    assert torch.equal(rebuilt(sight, 310, 310)[0], torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool())
    long, fours, twos = sight.batches
    assert (long, fours.tolist(), twos.tolist()) == (slice(4, 304), [[0, 1, 2, 3], [306, 307, 308, 309]], [[304, 305]])
