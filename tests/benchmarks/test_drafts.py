"""The speculation benchmark's own checks, on a tiny model. No time is asserted."""

import pytest
from drafts import acceptance, against_plain, check_over_step, useless_against_plain

from fovea_vlm import Request, load
from fovea_vlm.engine.vlm import Vlm
from workbench.checkpoints import tiny_checkpoint
from workbench.drafting import drafting_anywhere

ASKED = Request("Hi", max_tokens=24, sampling="custom", temperature=1.5, seed=6)


def test_a_figure_is_refused_where_nothing_was_drafted():
    vlm = load(tiny_checkpoint("qwen3"), precision="bf16", device="cpu")
    for measure in (against_plain, check_over_step):
        with pytest.raises(SystemExit, match="drafted"):
            measure(vlm, ASKED)
    with drafting_anywhere():
        assert check_over_step(vlm, ASKED) > 0


def test_the_wrong_drafter_is_never_right_and_the_model_itself_always_is():
    vlm = load(tiny_checkpoint("qwen3"), precision="fp32", device="cpu")
    useless = useless_against_plain(vlm, ASKED)
    assert useless["same_text"] and not any(each["accepted"] for each in useless["drafts"])
    own = acceptance(Vlm(vlm.weights, draft=vlm.weights), ASKED, "draft_model")
    assert own["same_text"] and own["accepted"] == own["drafted"] > 10
