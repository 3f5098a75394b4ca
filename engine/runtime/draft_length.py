"""How many tokens are worth drafting, from the share that was accepted and the time that drafting and checking took."""

from collections.abc import Hashable

from .draft_costs import Costs

LENGTHS = 1, 3, 7  # few, as each needs a graph of its own
_FADING = 0.8  # of the rounds before
_READ_IN_A_STEP = 4  # tokens of a backlog, which goes in chunks
_ALLOWANCE = 0.015  # the share of its time that an answer may spend to see whether drafts have got better
_MOST_CREDIT = 4.0  # steps: of the time that drafts have saved, as much may go to that too


def round_cost(costs: Costs, drafter: Hashable, length: int) -> float:
    return costs.check(length) + length * costs.token(drafter)


class DraftLength:
    """For one drafter in one answer."""

    def __init__(self, costs: Costs, drafter: Hashable) -> None:
        self._costs, self._drafter = costs, drafter
        self._accepted, self._judged = 0.75, 1.0  # a hopeful start, which one round outweighs
        self._credit = 0.0

    def choose(self, backlog: int) -> int:
        """0 for a plain step."""
        best = max(LENGTHS, key=self._speed_up)
        if self._speed_up(best) > 1:
            return best
        reading = backlog * self._costs.token(self._drafter) / _READ_IN_A_STEP
        trial = max(LENGTHS, key=lambda length: (length + 1) / self._cost(length))  # the best if drafts were right
        return trial if self._credit >= reading + self._cost(trial) - 1 else 0

    def count_step(self) -> None:
        self._credit += _ALLOWANCE

    def record(self, drafted: int, accepted: int, steps: float) -> None:
        """`steps` is all that the round took."""
        self._accepted = _FADING * self._accepted + accepted
        self._judged = _FADING * self._judged + min(accepted + 1, drafted)  # those after a wrong one tell nothing
        self._credit = min(self._credit + accepted + 1 - steps, _MOST_CREDIT)

    def _cost(self, length: int) -> float:
        return round_cost(self._costs, self._drafter, length)

    def _speed_up(self, length: int) -> float:
        share = self._accepted / self._judged
        return sum(share**kept for kept in range(length + 1)) / self._cost(length)
