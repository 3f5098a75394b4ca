import unicodedata

import pytest

from fovea_vlm.engine.chat.presets import presets, prompt_for
from fovea_vlm.errors import FoveaError

TEXT = "Décris l'image.\n用中文回答。 {size} 100%"


def test_every_preset_gives_a_prompt_of_its_own():
    plain = [name for name in presets(None) if not name.startswith("rewrite")]
    assert plain[0] == presets(None)[0] == "detailed_caption"
    assert len({prompt_for(name, " \n", None) for name in plain}) == len(plain) == 16
    assert {prompt_for(name, TEXT, None) for name in plain} == {TEXT}


@pytest.mark.parametrize("name", ["rewrite_image_prompt", "rewrite_video_prompt"])
def test_rewriting_wraps_the_typed_text_as_it_is(name):
    prompt = prompt_for(name, r"a {prompt} \1 cat", None)
    assert prompt.startswith("Rewrite") and prompt.endswith(r": a {prompt} \1 cat")
    with pytest.raises(FoveaError, match="Type that text"):
        prompt_for(name, "", None)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_preset_survives_notepad(tmp_path, encoding, line_end):
    (tmp_path / "mine.TXT").write_bytes(f"{TEXT}\n\n".replace("\n", line_end).encode(encoding))
    assert presets(tmp_path) == [*presets(None), "mine"]
    assert prompt_for("mine", "", tmp_path) == TEXT


def test_a_name_with_accents_is_the_same_on_every_system(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "été v1.2.txt")).write_text("Summer?")
    (tmp_path / "._été v1.2.txt").write_bytes(b"\0\5\26\7")
    assert presets(tmp_path) == [*presets(None), "été v1.2"]
    assert prompt_for("été v1.2", "", tmp_path) == "Summer?"


def test_a_users_preset_replaces_one_of_the_same_name(tmp_path):
    (tmp_path / "tags.txt").write_text("Three tags.")
    assert (presets(tmp_path), prompt_for("tags", "", tmp_path)) == (presets(None), "Three tags.")


@pytest.mark.parametrize("content", [b" \r\n", "été".encode("cp1252"), "a".encode("utf-16"), "a".encode("utf-16-le")])
def test_a_bad_file_is_named_and_troubles_no_other_preset(tmp_path, content):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(FoveaError, match=r"bad\.txt.*UTF-8"):
        prompt_for("bad", "", tmp_path)
    assert prompt_for("ocr", "", tmp_path) == prompt_for("ocr", "", None)


@pytest.mark.parametrize("name", ["absent", "../secret"])
def test_an_unknown_preset_lists_the_known_ones(tmp_path, name):
    (tmp_path / "secret.txt").write_text("Not a preset.")
    with pytest.raises(FoveaError, match=r"no preset.*short_caption"):
        prompt_for(name, "", tmp_path / "presets")
