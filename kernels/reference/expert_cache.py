"""Keeps the most used experts in the slots of a stack on the device, and fetches the others as they are chosen."""

import torch
from torch import Tensor

USE = 256  # what a step adds to the count of an expert that it chose
FADING = 128  # steps in which a count falls to about a third


def counts_uses(chosen: Tensor, experts: int) -> bool:
    """A large step chooses nearly all. Counting it would evict the next layers' experts just before their turn."""
    return 2 * chosen.numel() <= experts or len(chosen) == 1


def assign_slots(
    chosen: Tensor,  # (tokens, top_k)
    slots: Tensor,  # (layers, experts): where each is, or -1. Every slot is taken, and there are at least `experts`
    uses: Tensor,  # (layers, experts)
    layer: int,
    moves: Tensor,  # (2, 1 + experts): how many to fetch, and which; how many there ever were, and their slots
) -> None:
    """Give each chosen expert that has no slot that of the least used expert of another layer."""
    wanted = torch.zeros_like(slots[layer], dtype=torch.bool).index_fill_(0, chosen.flatten().long(), True)
    if counts_uses(chosen, len(wanted)):
        uses[layer] += USE * wanted - (uses[layer] + FADING - 1) // FADING
    lacking = (wanted & (slots[layer] < 0)).nonzero()[:, 0]
    ranks = uses.masked_fill(slots < 0, USE * FADING + 1)
    ranks[layer] = USE * FADING + 1
    evicted = ranks.flatten().argsort(stable=True)[: len(lacking)]
    moves[0, 0], moves[1, 0] = len(lacking), moves[1, 0] + len(lacking)
    moves[0, 1 : 1 + len(lacking)] = lacking
    moves[1, 1 : 1 + len(lacking)] = slots[layer, lacking] = slots.flatten()[evicted]
    slots.view(-1)[evicted] = -1


def fetch_experts(
    moves: Tensor,
    host_0: Tensor,  # (experts, bytes), pinned: the values and the scales of two stacks
    host_1: Tensor,
    host_2: Tensor,
    host_3: Tensor,
    held_0: Tensor,  # (slots, bytes)
    held_1: Tensor,
    held_2: Tensor,
    held_3: Tensor,
) -> None:
    (count, *experts), (_, *slots) = moves.tolist()
    for expert, slot in zip(experts[:count], slots, strict=False):
        for host, held in ((host_0, held_0), (host_1, held_1), (host_2, held_2), (host_3, held_3)):
            held[slot].copy_(host[expert], non_blocking=True)
