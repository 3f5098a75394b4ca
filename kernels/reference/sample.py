"""Chooses each row's next token. Equal scores go to the lower token, so rows never sway each other."""

import torch
from torch import Tensor

# The columns of `settings`. UNIFORM is the row's random number; MASKED says whether `allowed` applies.
TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTY, UNIFORM, MASKED, PRESENCE = range(8)
COLUMNS = 8
IN_PROMPT, IN_ANSWER = 1, 2  # in `seen`. The repetition penalty is for both, the presence penalty for the second
MOST_CANDIDATES = 128  # the kernel's limit; a wider choice needs the reference implementation's sort
BLOCK = 512


def scratch_for(rows: int, vocabulary: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, -(-vocabulary // BLOCK), dtype=torch.int64, device=device)


def _ranked(scores: Tensor, token: Tensor, count: int) -> Tensor:
    """The best tokens in order. `topk` breaks ties as it likes, and on Apple's GPUs it is wrong for int64."""
    least = scores.topk(count).values[:, -1:]
    lower_first = (len(token) - token).float()
    chosen = ((scores > least) * len(token) + lower_first).masked_fill(scores < least, 0).topk(count).indices
    return chosen.gather(1, scores.gather(1, chosen).sort(dim=1, descending=True, stable=True).indices)


def sample(
    logits: Tensor,  # (rows, vocabulary)
    settings: Tensor,  # (rows, COLUMNS), fp32
    allowed: Tensor,  # (rows, vocabulary / 32), one bit a token
    seen: Tensor,  # (rows, vocabulary), uint8; the chosen token is marked in it
    candidates: int,  # at least every row's top k
    scratch: Tensor,
    picked: Tensor,  # (rows, 2), int64: the token, and 1 if the logits were not finite
) -> None:
    temperature, top_k, top_p, min_p, penalty, uniform, masked, presence = settings[:, :, None].unbind(1)
    token = torch.arange(logits.shape[1], device=logits.device)
    raw = logits.float()
    scores = torch.where(seen.bool(), torch.where(raw < 0, raw * penalty, raw / penalty), raw)
    scores = torch.where(seen == IN_ANSWER, scores - presence, scores)
    scores = scores.masked_fill((masked > 0) & ((allowed[:, token >> 5] >> (token & 31)) & 1 == 0), -torch.inf)
    scores = scores.masked_fill(raw.isnan(), torch.inf)

    ranked = _ranked(scores, token, candidates)
    best = scores.gather(1, ranked)
    mass = ((best - best[:, :1]) / temperature).exp().masked_fill(token[:candidates] >= top_k, 0)
    running = mass.cumsum(1)
    mass = mass * ((running - mass < top_p * running[:, -1:]) & (mass >= min_p))
    running = mass.cumsum(1)
    choice = ((running <= uniform * running[:, -1:]) & (mass > 0)).sum(1, keepdim=True)
    chosen = ranked.gather(1, choice.minimum((mass > 0).sum(1, keepdim=True) - 1).clamp(min=0))
    seen.scatter_(1, chosen, IN_ANSWER)
    picked.copy_(torch.cat([chosen, best[:, :1].isinf()], dim=1))
