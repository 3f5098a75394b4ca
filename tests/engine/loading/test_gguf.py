"""GGUF files that llama.cpp's converter and quantiser wrote, against the folders that they were made from."""

from copy import deepcopy
from unicodedata import is_normalized

import pytest
import torch

from fovea_vlm import Request, load
from fovea_vlm.engine.families.registry import BLUEPRINTS
from fovea_vlm.engine.families.signatures import GGUF_ARCHITECTURES
from fovea_vlm.engine.hub.gguf_header import read_header
from fovea_vlm.engine.loading import tokenizer
from fovea_vlm.engine.loading.formats import ALONE, open_source
from fovea_vlm.engine.loading.precision import plan
from fovea_vlm.errors import FoveaError
from fovea_vlm.patches.quantised.weights import QuantisedWeight
from workbench.checkpoints import FAMILIES
from workbench.gguf_files import quantised, rewritten, run_program, tiny_ggufs
from workbench.llama_checkpoints import LLAMAS
from workbench.llama_cpp import pinned_llama_cpp
from workbench.parity import noise

pytestmark = pytest.mark.xdist_group("gguf")
CPU = torch.device("cpu")
SAMPLE = ["qwen3_vl", "qwen3_5", "gemma4_e2b", "llama"]
# The converter takes neither of their vision encoders.
CONVERTED = [family for family in (*FAMILIES, *LLAMAS) if family not in ("paligemma2", "joycaption")]
TEXT = "Describe the cat's 1234 colours,  in détail.\n\n<b>é</b> 猫"


@pytest.fixture(scope="module")
def files(request):
    return tiny_ggufs([*CONVERTED, "joycaption"] if request.config.getoption("--full") else SAMPLE)


def sampled(names, sample):
    return [pytest.param(name, marks=() if name in sample else pytest.mark.full) for name in names]


def on_cpu(path, **options):
    vlm = load(path, device="cpu", **options)
    vlm.weights.model.generation_config.stop_loops = False
    return vlm


def answered(vlm, request):
    run = vlm.run([request])
    replies = list(run.in_order())
    return replies[0].text, run.report(replies)


def alone(file, folder):
    folder.mkdir(exist_ok=True)
    (folder / file.name).symlink_to(file)
    return folder / file.name


def test_the_dropdown_knows_every_architecture_that_loads():
    assert {name for blueprint in BLUEPRINTS for name in blueprint.architectures} == GGUF_ARCHITECTURES


def test_the_tokenizer_that_was_built_is_used_and_not_a_copy(files, monkeypatch):
    built, build = [], tokenizer.build
    monkeypatch.setattr(tokenizer, "build", lambda *given: built.append(build(*given)) or built[0])
    backend = open_source(files["qwen3_vl"].model, ALONE).processor().tokenizer.backend_tokenizer
    assert backend is built[0]
    assert deepcopy(backend) is not backend


@pytest.mark.parametrize("family", sampled(CONVERTED, SAMPLE))
def test_f32_gives_the_ids_tensors_logits_and_text_of_its_folder(files, family):
    folder, file = on_cpu(files[family].folder), on_cpu(files[family].model)
    expected = folder.weights.model.state_dict()
    assert file.weights.model.state_dict().keys() == expected.keys()
    for name, tensor in file.weights.model.state_dict().items():  # Gemma's embeddings are cut to its tokenizer
        wanted = expected[name][: len(tensor)] if tensor.ndim else expected[name]
        torch.testing.assert_close(tensor, wanted, rtol=0, atol=2e-6, msg=name)
    images = [noise(288, 256)] if files[family].mmproj.exists() else []
    ask = Request(TEXT, images, sampling="greedy", max_tokens=4, max_megapixels=0.1)
    assert torch.equal(*(vlm.prompter.build(ask).inputs["input_ids"] for vlm in (folder, file)))
    logits = file.prompt_logits(ask)
    torch.testing.assert_close(logits, folder.prompt_logits(ask)[: len(logits)], rtol=0, atol=2e-4)
    text, report = answered(file, ask)
    assert (text, report["decoder"]) == (answered(folder, ask)[0], "fast")
    assert not file.weights.notes or family == "gemma3_text"  # nothing in its file says that it never had an mmproj
    assert set(file.prompter.stops) >= set(folder.prompter.stops)


@pytest.mark.parametrize(
    "family",
    sampled(
        [
            "qwen2_5_vl",
            "qwen3_vl",
            "qwen3_vl_moe",
            "qwen3_5",
            "qwen3_5_moe",
            "gemma3",
            "gemma4_e2b",
            "gemma4_12b",
            "smolvlm",
        ],
        ["qwen3_vl"],
    ),
)
def test_without_its_mmproj_it_answers_text_and_says_so(files, tmp_path, family):
    vlm, ask = on_cpu(alone(files[family].model, tmp_path)), Request(TEXT, sampling="greedy", max_tokens=4)
    text, report = answered(vlm, ask)
    assert (text, report["decoder"]) == (answered(on_cpu(files[family].folder), ask)[0], "fast")
    assert any("answers text only" in note for note in report["notes"])
    with pytest.raises(FoveaError, match="reads only text"):
        vlm.prompter.build(Request("Hello", [noise(64, 64)]))


RECIPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"]


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3_5", "Q4_K_M"),
        *(pytest.param("llama", recipe, marks=() if recipe == "Q3_K_M" else pytest.mark.full) for recipe in RECIPES),
        *(
            pytest.param(name, "Q4_K_M", marks=pytest.mark.full)
            for name in ("qwen3_vl_moe", "gemma4_e2b", "gemma4_26b")
        ),
    ],
)
def test_quantised_weights_stay_packed_and_are_exactly_what_gguf_unpacks(files, tmp_path, family, recipe):
    file = quantised(files[family].model, recipe)
    mmproj = files[family].mmproj if files[family].mmproj.exists() else "auto"
    packed, dense = on_cpu(file), on_cpu(rewritten(file, tmp_path / "dense.gguf"), mmproj=mmproj)
    modules = packed.weights.model.named_modules()
    kept = {name: weight for name, weight in modules if isinstance(weight, QuantisedWeight)}
    assert any(name.endswith(("down_proj.weight", "down_proj")) for name in kept)
    for name, weight in kept.items():
        assert torch.equal(weight.matrix.dense(torch.float32), dense.weights.model.get_parameter(name)), name
    assert sum(part.nbytes for weight in kept.values() for part in weight.buffers()) < 1.1 * file.stat().st_size
    assert plan(file, "auto", CPU).nbytes == pytest.approx(packed.weights.nbytes, rel=0.02)
    ask = Request(TEXT, sampling="greedy", max_tokens=3)
    text, report = answered(packed, ask)
    assert (text, report["precision"], report["decoder"]) == (answered(dense, ask)[0], recipe, "fast")
    assert not packed.weights.notes
    with pytest.raises(FoveaError, match=f"already quantised with {recipe}"):
        on_cpu(file, precision="int4")


def test_a_type_without_a_kernel_is_converted_with_a_note(files, tmp_path):
    file = quantised(files["llama"].model, "IQ3_S")
    converted, dense = on_cpu(file), on_cpu(rewritten(file, tmp_path / "dense.gguf"))
    assert any("no kernel for IQ3_S" in note and "int4" in note for note in converted.weights.notes)
    found, expected = (vlm.weights.model.model.layers[0].mlp.up_proj.weight for vlm in (converted, dense))
    assert (found.matrix.dense(torch.float32) - expected).norm() < 0.1 * expected.norm()


def test_a_split_file_loads_from_any_part_and_a_missing_part_is_named(files, tmp_path):
    run_program("llama-gguf-split", "--split-max-tensors", "8", files["llama"].model, tmp_path / "tiny")
    first, second, *_ = sorted(tmp_path.iterdir())
    expected = on_cpu(files["llama"].model).prompt_logits(Request(TEXT))
    assert all(torch.equal(on_cpu(part).prompt_logits(Request(TEXT)), expected) for part in (first, second))
    second.unlink()
    with pytest.raises(FoveaError, match=f"{second.name} is missing"):
        on_cpu(first)
    with pytest.raises(FoveaError, match="is one of 3 parts"):
        on_cpu(first.rename(tmp_path / "renamed.gguf"))


def paired(model, folder, **mmprojs):
    for name, file in mmprojs.items():
        (folder / f"{name.replace('_', '-')}.gguf").symlink_to(file)
    (folder / "Cats-2B-Q8_0.gguf").symlink_to(model)
    return folder / "Cats-2B-Q8_0.gguf"


def test_an_mmproj_is_paired_by_what_it_holds_and_then_by_its_name(files, tmp_path):
    own, older = files["qwen3_vl"].mmproj, files["qwen3_5"].mmproj
    model = paired(files["qwen3_vl"].model, tmp_path, mmproj_Cats_2B_F16=older, mmproj_Dogs_F16=own)
    assert plan(model, "auto", CPU).notes == (
        "The vision encoder is from mmproj-Dogs-F16.gguf, which fits but has another name.",
    )
    (tmp_path / "mmproj-Birds-F16.gguf").symlink_to(own)
    with pytest.raises(FoveaError, match=r"Several.*mmproj-Birds-F16.gguf, mmproj-Dogs-F16.gguf"):
        plan(model, "auto", CPU)
    assert not on_cpu(model, mmproj=tmp_path / "mmproj-Birds-F16.gguf").weights.notes
    (tmp_path / "Cats-2B.mmproj-Q8_0.gguf").symlink_to(own)
    chosen = plan(model, "auto", CPU)
    assert not chosen.notes and not chosen.architecture.text_only


@pytest.mark.parametrize(
    ("model", "mmproj", "reason"),
    [
        ("qwen3_vl", "qwen3_5", "another generation"),
        ("qwen3_vl", "gemma4_e2b", r"another family \(gemma4v\)"),
        ("llama", "qwen3_vl", "reads only text"),
    ],
)
def test_a_wrong_mmproj_is_refused(files, model, mmproj, reason):
    with pytest.raises(FoveaError, match=reason):
        on_cpu(files[model].model, mmproj=files[mmproj].mmproj)


def test_files_in_the_wrong_place_are_explained(files):
    made = files["qwen3_vl"]
    with pytest.raises(FoveaError, match="is an mmproj"):
        on_cpu(made.mmproj)
    with pytest.raises(FoveaError, match="it is not an mmproj"):
        on_cpu(made.model, mmproj=made.model)
    with pytest.raises(FoveaError, match="goes with a GGUF"):
        on_cpu(made.folder, mmproj=made.mmproj)
    with pytest.raises(FoveaError, match="There is no mmproj"):
        on_cpu(made.model, mmproj="nowhere.gguf")


@pytest.mark.parametrize(
    "name", sampled(["qwen2", "qwen35", "llama-bpe", "gemma-4", "llama-spm"], ["llama-spm", "qwen2"])
)
def test_real_vocabularies_give_the_ids_that_llama_cpp_expects(name):
    file = pinned_llama_cpp() / "models" / f"ggml-vocab-{name}.gguf"
    built = tokenizer.build(tokenizer.from_gguf(read_header(file).metadata))
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    # Where llama.cpp departs from transformers: it does not normalise, and doubles a leading space.
    cases = {
        text: list(map(int, line.split()))
        for text, line in zip(texts[:-1], lines, strict=False)
        if is_normalized("NFC", text) and not (name == "llama-spm" and text.startswith(" "))
    }
    assert len(cases) > 25
    assert {text: built.encode(text).ids for text in cases} == cases
    assert [built.decode(ids) for ids in cases.values()] == list(cases)


def test_markup_that_a_file_mislabels_or_lacks_is_still_one_token_each():
    tokens = ["<unused0>", "<unused1>", "<start_of_turn>", *"<>start_ofunimge"]
    tokens = list(dict.fromkeys(tokens))
    vocabulary = tokenizer.Vocabulary(tokens, [1] * len(tokens), scores=[0.0] * len(tokens))
    built = tokenizer.build(vocabulary, ["<image_soft_token>"], "{{ bos_token }}<start_of_turn>user")
    assert built.encode("<start_of_turn><image_soft_token>").ids == [2, 1]
