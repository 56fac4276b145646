"""The inputs of a decoder whose lengths differ, although its file gives them the same name."""

from collections.abc import Mapping

from emery.formats.onnx import OnnxSource
from emery.formats.source import Source
from emery.runtime.state import kv_pairs_by_name

_MASK = "attention_mask"


def length_groups(source: Source) -> Mapping[str, object]:
    """The inputs that share only their batch size with those outside their group.

    A placeholder has no length. A mask covers the past too, but some exports name its length like
    that of the new tokens.
    """
    if not kv_pairs_by_name(source.outputs, source.inputs):
        return {}
    return {**placeholder_inputs(source), _MASK: _MASK}


def placeholder_inputs(source: Source) -> Mapping[str, object]:
    """The inputs that only one branch of a merged decoder reads, each with that branch.

    The caller chooses the branch, and feeds placeholders to the other.
    """
    if isinstance(source, OnnxSource) and kv_pairs_by_name(source.outputs, source.inputs):
        branches = source.branch_only_inputs()
        if kv_pairs_by_name(source.outputs, branches):
            return branches
    return {}
