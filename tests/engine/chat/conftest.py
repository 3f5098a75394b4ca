import re
from dataclasses import dataclass
from functools import cache

import pytest
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

from fovea_vlm.engine.chat.prompt import Prompter
from fovea_vlm.engine.loading.weights import tokenizer_of
from fovea_vlm.engine.request import Request
from workbench.checkpoints import FAMILIES, TEXT_ONLY, real_config_checkpoint, tiny_checkpoint


@dataclass
class Kit:
    """What a model needs to be asked something, without its weights."""

    processor: object
    config: object
    generation_config: object

    def __post_init__(self):
        self.tokenizer = tokenizer_of(self.processor)
        self.prompter = Prompter(self.processor, self.config, self.generation_config)

    def build(self, *arguments, **fields):
        return self.prompter.build(Request(*arguments, **fields))

    def answer(self, *arguments, **fields):
        return self.prompter.answer(self.build(*arguments, **fields))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def shown(self, prompt):
        """The prompt as text, with each run of placeholders written once."""
        return re.sub(r"(<[^<>]+>)\1+", r"\1", self.tokenizer.decode(prompt.inputs["input_ids"][0]))

    def count(self, prompt, token):
        return int((prompt.inputs["input_ids"] == self.tokenizer.convert_tokens_to_ids(token)).sum())


@pytest.fixture(scope="session")
def kit():
    """Takes a family, or the name of a release whose real config and template are used."""

    @cache
    def load(name, template=None):
        folder = tiny_checkpoint(name) if name in FAMILIES else real_config_checkpoint(name)
        if folder is None:
            pytest.skip("needs a copy of the release's config")
        processor = (AutoTokenizer if name in TEXT_ONLY else AutoProcessor).from_pretrained(folder)
        if template is not None:
            processor.chat_template = template or None
        return Kit(processor, AutoConfig.from_pretrained(folder), GenerationConfig.from_pretrained(folder))

    return load
