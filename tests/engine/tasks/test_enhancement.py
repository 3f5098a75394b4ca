import pytest

from fovea_vlm.engine.limits import validate
from fovea_vlm.engine.tasks.enhancement import TARGETS, enhancement
from fovea_vlm.errors import FoveaError


def test_each_target_has_its_own_advice_with_and_without_images():
    requests = [enhancement("\ufeffa {cat}\r\n", target, images) for target in TARGETS for images in ([], ["a.png"])]
    assert len({request.prompt for request in requests}) == 16
    for request in requests:
        validate(request)
        assert request.prompt.endswith("Idea: a {cat}")


def test_an_image_is_enough_except_for_an_edit():
    assert enhancement("", "Wan", ["a.png"]).images == ["a.png"]
    for target, images, message in (("Wan", [], "nothing"), ("FLUX.2", ["a.png"], "should change"), ("SD", [], "LTX")):
        with pytest.raises(FoveaError, match=message):
            enhancement(" ", target, images)
