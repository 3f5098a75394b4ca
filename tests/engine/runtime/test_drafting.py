"""What lookup drafts, and how many tokens are drafted at what cost. No clock is read: the costs are given."""

import random

import numpy as np
import pytest

from fovea_vlm.engine.runtime.draft_costs import Timings
from fovea_vlm.engine.runtime.draft_length import DraftLength
from fovea_vlm.engine.runtime.lookup import Lookup

CHEAP = {1: 1.05, 3: 1.2, 7: 1.5}  # steps that a check takes, by drafted tokens
DEAR = {1: 2.2, 3: 2.9, 7: 2.7}


@pytest.mark.parametrize(
    ("prompt", "answer", "draft"),
    [
        ("xabcdefgh.", "abcd", "efg"),
        ("xabcdefgh.", "bcd", ""),
        ("abcd12 abcd34 ", "abcd", "34 "),
        ("zabcd12 abcd34 ", "zabcd", "12 "),
        ("?", "abcdefg abcd", "efg"),
        ("?", "ababab", "aba"),
        ("abcd", "ab", ""),
    ],
    ids=["copy", "too short", "latest", "longest", "own answer", "round again", "no start before the text"],
)
def test_lookup_drafts_what_followed_the_best_match(prompt, answer, draft):
    lookup = Lookup(np.array(list(prompt.encode())), 20)
    assert bytes(lookup.draft(list(answer.encode()), 3)).decode() == draft


def test_lookup_promises_a_draft_one_token_before_it_has_one():
    lookup = Lookup(np.array(list(b"xabcdefgh.")), 20)
    assert [lookup.backlog(list(b"abc"[:length])) for length in (1, 2, 3)] == [None, None, 0]


def speed_up(is_right, checks, token_cost, costs, tokens=256):
    length, done, steps = DraftLength(costs, "drafter"), 0, 0.0
    while done < tokens:
        length.count_step()
        count = length.choose(0)
        accepted = next((place for place in range(count) if not is_right(done + place)), count)
        taken = checks[count] + count * token_cost if count else 1
        if count:
            costs.record("drafter", token_cost)
            costs.record(count, checks[count])
            length.record(count, accepted, taken)
        done, steps = done + accepted + 1, steps + taken
    return done / steps


@pytest.mark.parametrize("token_cost", [0, 0.1, 0.6])
@pytest.mark.parametrize("checks", [CHEAP, DEAR])
def test_a_drafter_that_is_always_wrong_costs_at_most_five_percent(checks, token_cost):
    costs = Timings()
    first, *later = (speed_up(lambda _: False, checks, token_cost, costs) for _ in range(3))
    assert 0.95 <= first < 1 and min(later) >= 0.95  # the first knows no cost yet, and has to try


@pytest.mark.parametrize("checks", [CHEAP, DEAR])
def test_a_drafter_that_is_always_right_drafts_the_most(checks):
    assert speed_up(lambda _: True, checks, 0, Timings()) > 0.85 * 8 / checks[7]


def test_drafting_starts_again_when_drafts_get_better():
    assert speed_up(lambda place: place > 100, CHEAP, 0, Timings(), tokens=500) > 2


def test_middling_drafts_are_used_only_where_checks_are_cheap():
    dice = random.Random(0)
    right = [dice.random() < 0.5 for _ in range(3000)]
    assert speed_up(right.__getitem__, CHEAP, 0, Timings(), tokens=2000) > 1.4
    assert speed_up(right.__getitem__, DEAR, 0, Timings(), tokens=2000) > 0.95
