"""The config, processor and generation settings of a file that comes with none, from its family's blueprint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, processors

from ...errors import FoveaError
from ...patches.transformers_internals import handed_over
from ..families.blueprint import Blueprint, Contents, NotAsReleased
from ..families.registry import model_class_of
from .source import Architecture, places_in


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Anything can stand in a header, so whatever goes wrong in making sense of one is the file's fault."""
    try:
        yield
    except FoveaError:
        raise
    except NotAsReleased as error:
        raise FoveaError(f"{path} cannot be used: {error}. Choose another file, or the original model.") from error
    except Exception as error:
        raise FoveaError(
            f"{path} does not describe a whole model ({type(error).__name__}: {error}). "
            "Download it again, or choose the original model."
        ) from error


class Rebuilt:
    def __init__(
        self,
        blueprint: Blueprint,
        contents: Contents,
        backend: Tokenizer,
        *,
        roles: Mapping[str, str],
        template: str | None = None,
        starts_texts: bool = False,
    ) -> None:
        """`roles` has `bos_token` and the like. With `starts_texts`, every text is given that token."""
        self._blueprint, self._backend, self._roles, self._starts_texts = blueprint, backend, roles, starts_texts
        config = transformers.AutoConfig.for_model(**blueprint.config(contents, self._id))
        self.architecture = architecture = Architecture(config, model_class_of(config))
        self.template = template
        cannot_show = not architecture.text_only and blueprint.image_mark not in (template or "")
        if blueprint.template and (not template or cannot_show):
            self.template = blueprint.template(contents)
        if template and template != self.template:
            note = "The file's chat template has no place for an image, so Fovea's own for this family was used."
            self.architecture = replace(architecture, notes=(note,))
        self.places = places_in(architecture.skeleton())
        tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
        if lacking := [name for name in self.places if name not in contents and name not in tied]:
            raise NotAsReleased(f"it lacks {len(lacking)} of the model's tensors, such as {lacking[0]}")
        for name, (_, shape) in self.places.items():
            if name in contents and _squeezed(found := contents.shape(name)) != _squeezed(shape):
                raise NotAsReleased(f"its {name} has the shape {found}, where the rest calls for {tuple(shape)}")

    def processor(self) -> Any:
        blueprint, backend = self._blueprint, self._backend
        if self._starts_texts and (start := self._roles.get("bos_token")):
            backend.post_processor = processors.TemplateProcessing(
                [start, "$A"], special_tokens=[(start, self._id(start))]
            )
        sees = blueprint.processor is not None and not self.architecture.text_only
        with handed_over(backend):
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=backend,
                chat_template=self.template,
                extra_special_tokens=dict(blueprint.named_tokens) if sees else {},
                clean_up_tokenization_spaces=False,
                **self._roles,
            )
        if blueprint.processor is None or not sees:
            return tokenizer
        return blueprint.processor(self.architecture.config, tokenizer, self.template)

    def generation_config(self, **stated: Any) -> Any:
        settings = {**self._blueprint.sampling, **stated}
        ends = (self._roles.get("eos_token", ""), *self._blueprint.stops)
        stops = list(dict.fromkeys(found for end in ends if (found := self._backend.token_to_id(end)) is not None))
        samples = settings.get("temperature", 0) > 0
        if not samples:
            settings = {
                key: value for key, value in settings.items() if key in ("repetition_penalty", "suppress_tokens")
            }
        return transformers.GenerationConfig(do_sample=samples, eos_token_id=stops or None, **settings)

    def _id(self, token: str) -> int:
        if (found := self._backend.token_to_id(token)) is None:
            raise NotAsReleased(f"its vocabulary lacks {token}")
        return int(found)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
