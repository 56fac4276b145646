"""Recognize a merged decoder, whose caller chooses a branch and feeds the other placeholders."""

from collections.abc import Mapping

from emery.formats.onnx import OnnxSource
from emery.formats.source import Source
from emery.runtime.state import kv_pairs_by_name


def placeholder_inputs(source: Source) -> Mapping[str, object]:
    """A merged decoder's inputs that only one branch reads, with that branch. Others have none."""
    if isinstance(source, OnnxSource) and kv_pairs_by_name(source.outputs, source.inputs):
        branches = source.branch_only_inputs()
        if kv_pairs_by_name(source.outputs, branches):
            return branches
    return {}
