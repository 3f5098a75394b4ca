"""Sends one model's attention to the selector for a while, through transformers' attention registry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ...journal import Journal, Phase
from ...kernels.dispatch import Kernels, Operation
from ..override import Attend, Entry, entered, overridden
from ..transformers_internals import ATTENTION_NAME, sdpa_mask, takes_backends, written_for_sdpa
from .contract import LONG_TEXT, LONG_VISION, MANY_KEYS, MANY_PATCHES, SOME_QUERIES, WIDE_SIGHT, AttentionCall, Operands
from .masks import ADDITIVE, CAUSAL, DENSE, OPEN, PackedSight, Sight, examine
from .priority import H72
from .selector import Selector

# transformers gives a meaning to names that contain "flash", "sdpa" or "flex_attention".
_NAME = "fovea"
# Keywords that are read here, that the mask already expresses, or that were meant for another part of the model.
_UNDERSTOOD = frozenset(
    (
        *("scaling", "is_causal", "s_aux", "dropout", "sliding_window"),
        *("position_ids", "cache_position", "use_cache", "labels", "logits_to_keep", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_shared_kv_states"),
    )
)


class Adapters(NamedTuple):
    """What a family adds to the patch."""

    vision_forward: Callable[[nn.Module, Kernels, Attend], Callable[..., Any] | None] = lambda *_: None
    leaves_alone: Callable[[Any], bool] = lambda config: False


class _Part:
    """The text model or a vision encoder, while it is patched."""

    def __init__(self, selector: Selector, phase: Phase, journal: Journal, implies_causality: bool) -> None:
        self.selector, self.phase, self.journal = selector, phase, journal
        self.encoder = phase == "vision"
        # A model written for eager attention says everything in its masks, and its `is_causal` may be wrong.
        self.implies_causality = implies_causality
        self._sights = WeakIdKeyDictionary()

    def sight(self, module: nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool | None) -> Sight:
        if mask is None:
            causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            return CAUSAL if causal and self.implies_causality and q.shape[2] > 1 else OPEN
        if mask.dtype != torch.bool:
            return ADDITIVE
        if not self.selector.wants_spans:
            return DENSE
        sight: Sight | None = self._sights.get(mask)
        if sight is None:
            sight = self._sights[mask] = examine(mask, len(q), q.shape[2], k.shape[2])
        return sight

    def packed_sight(self, bounds: Tensor, q: Tensor) -> Sight:
        if len(bounds) == 2:
            return OPEN
        sight: Sight | None = self._sights.get(bounds)
        if sight is None:
            sight = self._sights[bounds] = PackedSight(bounds.clone(), q.shape[2], q.device)
        return sight


_patched: dict[int, _Part] = {}  # by the id of the config that a part's layers hold


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_bounds: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    part = _patched[id(module.config)]
    if packed_bounds is None:
        sight = part.sight(module, query, key, attention_mask, keywords.get("is_causal"))
    else:
        sight = part.packed_sight(packed_bounds, query)
    scale, sinks = keywords.get("scaling"), keywords.get("s_aux")
    extras = [name for name in keywords if name not in _UNDERSTOOD and keywords[name] is not None]
    if keywords.get("dropout"):
        extras.append("dropout")
    if value.shape[3] != query.shape[3] or not query.dtype == key.dtype == value.dtype:
        extras.append("values unlike the keys")
    scale = query.shape[3] ** -0.5 if scale is None else scale
    operands = Operands(query, key, value, scale, sight, attention_mask, sinks, module, keywords)
    return _attend(part.selector, part.phase, operands, part.journal, tuple(extras)), None


def _attend(selector: Selector, phase: Phase, operands: Operands, journal: Journal, extras: tuple[str, ...]) -> Tensor:
    batch, heads, queries, head_dim = operands.q.shape
    _, kv_heads, keys, _ = operands.k.shape
    seen = keys // operands.sight.segments
    call = AttentionCall(
        selector.gpu,
        phase,
        operands.q.dtype,
        heads,
        kv_heads,
        head_dim,
        operands.sight.kind,
        one_query=queries == 1,
        square=queries == keys,
        whole_tiles=keys % 64 == 0,
        long=queries >= (LONG_VISION if phase == "vision" else LONG_TEXT),
        many_keys=keys >= MANY_KEYS and queries >= SOME_QUERIES,
        many_patches=phase == "vision" and batch * queries >= MANY_PATCHES and seen >= WIDE_SIGHT,
        sinks=operands.sinks is not None,
        extras=extras,
    )
    return selector.attend(call, operands, journal)


def _build_mask(*, config: Any, q_length: int, kv_length: int, **arguments: Any) -> Tensor | None:
    """Without a builder under its name, a backend is silently given no masks at all."""
    part = _patched[id(config)]
    if not part.encoder:
        part.phase = "decode" if q_length == 1 else "prefill"
    # "No mask" has to mean one thing here: that the last query sees the last key.
    if not part.implies_causality or q_length not in (1, kv_length):
        arguments["allow_is_causal_skip"] = False
    mask: Tensor | None = sdpa_mask(q_length=q_length, kv_length=kv_length, **arguments)
    return mask


class AttentionPatch:
    def __init__(
        self, model: Any, kernels: Kernels, attention: str, vision_attention: str, strict: bool, adapters: Adapters
    ) -> None:
        self._device, self.requested = kernels.device, {"requested": attention, "requested_vision": vision_attention}
        dtype = model.get_input_embeddings().weight.dtype
        self._text = Selector(attention, kernels, dtype, strict)
        same = vision_attention in ("same", attention)
        encoder = self._text if same else Selector(vision_attention, kernels, dtype, strict)
        self._parts: list[tuple[Any, Selector, Phase, bool]] = []
        self.notes: list[str] = []
        text, audio = model.config.get_text_config(), getattr(model.config, "audio_config", None)
        parts = {id(part.config): part for part in model.modules() if isinstance(part, PreTrainedModel)}
        for part in parts.values():
            config = part.config
            is_text = type(config) is type(text)
            if (config.sub_configs and not is_text) or type(config) is type(audio):
                continue
            selector = self._text if is_text else encoder
            if takes_backends(part) and not adapters.leaves_alone(config):
                self._parts.append((config, selector, "prefill" if is_text else "vision", written_for_sdpa(part)))
                self.notes += selector.notes
            else:
                self.notes.append(f"{type(part).__name__} takes no attention backend, and ran its own attention.")
        if attention == H72 and all(phase != "vision" for _, _, phase, _ in self._parts):
            self.notes.append(f"{H72} serves vision encoders, and this model has none that it can. It ran as auto.")
        language = set(model.get_decoder().modules())
        others = (module for module in model.modules() if module not in language)
        forwards = ((module, adapters.vision_forward(module, kernels, _attention)) for module in others)
        self._forwards = [(module, "forward", forward) for module, forward in forwards if forward]

    @contextmanager
    def applied(self, journal: Journal) -> Iterator[None]:
        """Patch this model alone, and put everything back on leaving."""
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, _build_mask)
        journal.note(*self.notes)
        entries: list[Entry] = []
        for config, selector, phase, implies_causality in self._parts:
            entries.append((_patched, id(config), _Part(selector, phase, journal, implies_causality)))
            entries.append((vars(config), ATTENTION_NAME, _NAME))
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with on_device, entered(entries), overridden(self._forwards):
            yield

    def attend_prompt(
        self, journal: Journal, q: Tensor, k: Tensor, v: Tensor, scale: float, sight: Sight, out: Tensor
    ) -> None:
        """For the fast decoder: (B, H, Q, D) against (B, Hkv, K, D), into (B, Q, H, D)."""
        result = _attend(self._text, "prefill", Operands(q, k, v, scale, sight, out=out), journal, ())
        if result is not out:
            out.copy_(result)

    def step_attention(
        self, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, journal: Journal
    ) -> tuple[str, Operation]:
        """A checked function with `decode_attention`'s signature that a CUDA graph can hold, and its name."""
        call = AttentionCall(self._text.gpu, "decode", dtype, heads, kv_heads, head_dim, one_query=True, square=False)
        return self._text.step(call, journal)
