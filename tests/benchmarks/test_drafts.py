"""The speculation benchmark's own checks, on a tiny model. No time is asserted."""

import pytest
import torch
from drafts import acceptance, against_plain, check_over_step, useless_against_plain
from speculation_replay import SMOLLM2_360M, replayed_lookup

from fovea_vlm import Request, load
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import tiny_checkpoint

ASKED = Request("Hi", max_tokens=24, sampling="custom", temperature=1.5, seed=6)


def test_a_figure_is_refused_where_nothing_was_drafted():
    vlm = load(tiny_checkpoint("qwen3"), precision="bf16", device="cpu", speculation="off")
    for measure in (against_plain, check_over_step):
        with pytest.raises(SystemExit, match="drafted"):
            measure(vlm, ASKED)
    assert check_over_step(Vlm(vlm.weights), ASKED) > 0


@pytest.mark.full
def test_the_recorded_answer_is_replayed_and_mostly_drafted():
    found = replayed_lookup(torch.device("cpu"), SMOLLM2_360M | {"num_hidden_layers": 1, "vocab_size": 2048})
    assert found["same_text"] and all(each["accepted"] > 0.7 * found["tokens"] for each in found["drafts"])


def test_the_wrong_drafter_is_never_right_and_the_model_itself_always_is():
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu")
    useless = useless_against_plain(vlm, ASKED)
    assert useless["same_text"] and not any(each["accepted"] for each in useless["drafts"])
    own = acceptance(Vlm(vlm.weights, draft=vlm.weights), ASKED, "draft_model")
    assert own["same_text"] and own["accepted"] == own["drafted"] > 10
