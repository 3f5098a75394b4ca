"""A loaded model with its choices of backend and decoder: the one object that nodes and programs hold."""

from collections.abc import Iterable, Iterator, Sequence
from operator import length_hint
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import Tensor

from ..errors import FoveaError
from ..journal import Journal
from ..patches.attention.patch import AttentionPatch
from .chat.prompt import Prompter
from .hub.resolve import resolve
from .loading.devices import resolve_device
from .loading.load import load_weights
from .loading.precision import plan
from .loading.weights import Weights
from .media.images import with_own_images
from .request import Reply, Request
from .runtime import sizing
from .runtime.context import Context, Watch
from .runtime.fallback import on_device
from .runtime.generation import Generation, computing_with
from .runtime.prefill import prefill

DECODERS = "auto", "stock"
_UNKNOWN_COUNT = 2**62
_ROWS_WORTH_EVICTING_FOR = 16
_PROMPTERS: WeakKeyDictionary[Weights, Prompter] = WeakKeyDictionary()


class Vlm:
    def __init__(
        self,
        weights: Weights,
        *,
        attention: str = "auto",
        vision_attention: str = "same",
        decoder: str = "auto",
        strict: bool = False,
    ) -> None:
        if decoder not in DECODERS:
            raise FoveaError(f"There is no decoder {decoder!r}. Choose one of: {', '.join(DECODERS)}.")
        self.weights, self.decoder, self.strict = weights, decoder, strict
        self.attention, self.vision_attention = attention, vision_attention
        model = weights.model
        self._patch = AttentionPatch(
            model, weights.kernels, attention, vision_attention, strict, weights.family.adapters
        )
        if weights not in _PROMPTERS:
            _PROMPTERS[weights] = Prompter(weights.processor, model.config, model.generation_config)
        self.prompter = _PROMPTERS[weights]

    def generate(self, requests: Request | Iterable[Request]) -> Iterator[Reply]:
        """Replies in the order of the requests, which are read as they are needed and answered in batches."""
        if isinstance(requests, Request | Sequence):
            return self.run([requests] if isinstance(requests, Request) else requests).in_order()
        # Requests are read ahead, and meanwhile a generator may close its image or seek to the next frame.
        return self.run(map(with_own_images, requests), count=length_hint(requests)).in_order()

    def run(
        self,
        requests: Iterable[Request],
        *,
        count: int | None = None,
        batch_size: int = 0,
        watch: Watch | None = None,
        reuse_features: bool = True,
    ) -> Generation:
        """`count` is the number of requests, if they have no length. `watch` sees every token, and may raise."""
        if batch_size < 0:
            raise FoveaError(f"batch_size is {batch_size}. Give 0 for automatic, or a number of images.")
        count = count or length_hint(requests) or _UNKNOWN_COUNT
        return Generation(self._context(watch, reuse_features), requests, count, batch_size, self.decoder == "auto")

    def _context(self, watch: Watch | None = None, reuse_features: bool = False) -> Context:
        encoder = self.attention if self.vision_attention == "same" else self.vision_attention
        key = encoder if reuse_features else None
        return Context(self.weights, self.prompter, self._patch, Journal(), watch or (lambda *_: None), key)

    def working_bytes(self, request: Request, count: int = 1) -> int:
        """The memory that answering takes beside the weights."""
        tokens, rows = self.prompter.estimate_tokens(request), min(count, _ROWS_WORTH_EVICTING_FOR)
        caches = rows * sizing.capacity_for(tokens + request.max_tokens) * self.weights.cache_bytes_per_token
        return caches + tokens * self.weights.prefill_bytes_per_token

    def prompt_logits(self, request: Request) -> Tensor:
        """The first token's scores, for comparing backends."""
        context, model, device = self._context(), self.weights.model, self.weights.device
        prompt = self.prompter.build(request)
        with computing_with(self.weights):
            self.weights.to_device()
            if self.weights.family.read_layer is None:
                with context.patched([]):
                    logits: Tensor = model(**on_device(prompt, self.weights)).logits
                return logits[0, -1].float()
            (features,) = context.see([prompt])
            if isinstance(features, FoveaError):
                raise features
            with context.patched([features]):
                return prefill(model, [prompt.inputs], device)[0].logits.float()


def load(
    model: str | Path,
    *,
    attention: str = "auto",
    precision: str = "auto",
    vision_attention: str = "same",
    decoder: str = "auto",
    device: str = "auto",
    strict: bool = False,
) -> Vlm:
    """Load a model folder, or a hub id, which is downloaded if it is not on disk."""
    place = resolve_device(device)
    folder = resolve(str(model), check=lambda config: plan(config, precision, place))
    weights = load_weights(folder, name=str(model), precision=precision, device=place)
    vlm = Vlm(weights, attention=attention, vision_attention=vision_attention, decoder=decoder, strict=strict)
    weights.to_device()
    return vlm
