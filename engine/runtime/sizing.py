"""How many rows fit beside the weights."""

import torch

MOST_ROWS = 64
MOST_CPU_ROWS = 8
PREFILL_TOKENS = 4608  # a batch of prompts beyond this takes more memory and is no faster
_BLOCK = 256


def capacity_for(tokens: int) -> int:
    return -(-tokens // _BLOCK) * _BLOCK


def free_bytes(device: torch.device) -> int:
    """With a tenth kept back: on Windows a full GPU does not fail, it spills to host memory and crawls."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.9 * (torch.cuda.mem_get_info(device)[0] + idle))


def plan_batch(device: torch.device, wanted: int, row_bytes: int, token_bytes: int, tokens: int) -> tuple[int, int]:
    """Rows, and the tokens to prefill at once, for prompts of about `tokens`."""
    if device.type != "cuda":
        return min(wanted, MOST_CPU_ROWS), PREFILL_TOKENS
    free = free_bytes(device)
    at_once = max(tokens, min(PREFILL_TOKENS, free // 4 // token_bytes))
    return max(1, min(wanted, MOST_ROWS, (free - at_once * token_bytes) // row_bytes)), at_once
