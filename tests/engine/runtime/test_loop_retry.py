import pytest

from fovea_vlm import Request, load
from fovea_vlm.errors import FoveaError
from workbench.checkpoints import tiny_checkpoint


@pytest.mark.parametrize("decoder", ["auto", pytest.param("stock", marks=pytest.mark.full)])
def test_a_loop_is_tried_again_with_a_penalty_and_fails_alone_if_it_comes_back(decoder):
    vlm = load(tiny_checkpoint("qwen2"), precision="fp32", device="cpu", decoder=decoder)
    vlm.weights.model.generation_config.stop_loops = True
    (red,), stop = vlm.weights.processor.encode(" red"), vlm.prompter.stops[0]
    steps = [0, 0, 0]

    def dictate(index, logits):
        """The first never wants to stop, the second nearly does, and the third does at once."""
        steps[index] += 1
        logits.zero_()
        logits[red], logits[stop] = 9, (1, 8, 10)[index]

    run = vlm.run([Request("Hi", sampling="greedy")] * 3, inspect=dictate)
    outcomes = dict(run)
    assert isinstance(outcomes[0], FoveaError) and "repeated itself" in str(outcomes[0])
    assert [(outcomes[index].text, outcomes[index].finish_reason) for index in (1, 2)] == [
        ("red", "stop"),
        ("", "stop"),
    ]
    assert steps == [128 + 128, 128 + 2, 1]
    assert any("tried again" in note for note in run.report()["notes"])
