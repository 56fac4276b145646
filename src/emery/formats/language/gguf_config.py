"""Translate a GGUF file's metadata into the settings of a config.json."""

from typing import Any

from emery.base.errors import ModelError
from emery.formats.language.architectures import (
    GGUF_ARCHITECTURES,
    Architecture,
    unknown_architecture_error,
)
from emery.formats.language.decoder_config import MAX_CONTEXT, MAX_LAYERS, Contexts, context_lengths
from emery.formats.language.gguf_header import GgufHeader
from emery.formats.language.rope import ORIGINAL_CONTEXT
from emery.formats.language.settings import Settings

# The keys that do not change the logits.
_HARMLESS = ("vocab_size", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout")
_GEMMA3_27B_LAYERS = 62


def settings_from_gguf(header: GgufHeader) -> tuple[Architecture, Settings]:
    """The architecture and settings of a decoder, except for RoPE's factors, which are tensors."""
    name = Settings(header.metadata).text("general.architecture", None)
    if name not in GGUF_ARCHITECTURES:
        if name is None and header.metadata.get("split.no"):
            raise ModelError("it is a later part of a split model; give the first, -00001-of-...")
        raise unknown_architecture_error(name, GGUF_ARCHITECTURES)
    architecture, keys = GGUF_ARCHITECTURES[name], Settings(header.metadata, f"{name}.")
    hidden_size, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", max(hidden_size // heads, 1))
    layers = keys.count("block_count", most=MAX_LAYERS)
    config: dict[str, Any] = {
        "hidden_size": hidden_size,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.count("context_length", most=MAX_CONTEXT),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "hidden_activation": architecture.defaults.get("hidden_activation"),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "sliding_window": keys.get("attention.sliding_window") or None,
        "rope_theta": keys.number("rope.freq_base", architecture.defaults.get("rope_theta")),
        "rope_scaling": _rope_scaling(keys),
        ORIGINAL_CONTEXT: keys.count("rope.scaling.original_context_length", None),
        "rope_magnitude": keys.number("rope.scaling.attn_factor", 1),
        # The half keeps the product with the head's size from being rounded down.
        "partial_rotary_factor": (keys.count("rope.dimension_count", head_size) + 0.5) / head_size,
    }
    if name == "gemma3":
        config["rope_local_base_freq"] = keys.number("rope.freq_base_swa", 10000)
        # No key has the scale of attention. llama.cpp knows the one exception by its depth.
        if layers == _GEMMA3_27B_LAYERS:
            config["query_pre_attn_scalar"] = hidden_size // heads
    if keys.get("attention.scale"):
        config["query_pre_attn_scalar"] = (
            min(max(keys.number("attention.scale"), 1e-30), 1e30) ** -2
        )
    config |= _sliding_layers(keys, layers, config["sliding_window"])
    if not keys.flag("attention.causal", True):
        raise keys.unsupported("attention.causal")
    for key in "attention.value_length", "attention.key_length_swa", "attention.value_length_swa":
        if keys.count(key, head_size) != head_size:
            raise keys.unsupported(key)
    for key in keys.unasked():
        if key not in _HARMLESS and keys.get(key):
            raise keys.unsupported(key)
    return architecture, Settings(config)


def gguf_context_lengths(header: GgufHeader) -> Contexts:
    _, settings = settings_from_gguf(header)
    longest = context_lengths(settings).longest
    return Contexts(longest, min(settings.count(ORIGINAL_CONTEXT, longest), longest))


def _sliding_layers(keys: Settings, layers: int, window: object) -> dict[str, Any]:
    key = "attention.sliding_window_pattern"
    if not window:
        slides = [False] * layers
    elif isinstance(keys.get(key), list):
        slides = keys.items(key, layers, (True, False).__contains__, "flags")
    elif period := keys.count(key, None):
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    else:
        return {}
    keys.get(key)
    return {"layer_types": ["sliding_attention" if item else "full_attention" for item in slides]}


def _rope_scaling(keys: Settings) -> dict[str, Any]:
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    original = keys.count("rope.scaling.original_context_length", None)
    if kind == "yarn":
        if keys.number("rope.scaling.yarn_ext_factor", 1) != 1:
            raise keys.unsupported("rope.scaling.yarn_ext_factor")
        return {
            "rope_type": kind,
            "factor": factor,
            ORIGINAL_CONTEXT: original,
            "attention_factor": keys.number("rope.scaling.yarn_attn_factor", None),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", None),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", None),
            "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        }
    return {"rope_type": "default" if kind in ("none", "longrope") else kind, "factor": factor}
