"""Make tract's KV caches, which are hidden state there, into inputs and outputs.

They get the names by which `Model.state` pairs them: `past...` and `present...`.
"""

import re

from emery.base.errors import ModelError
from emery.formats.nnef.syntax import Assignment, Document, Invocation, Name

_OPERATOR = "tract_transformers_dyn_kv_cache"
_ARGUMENTS = ("input", "name", "axis", "datum_type", "past_sequence_shape")


def expose_kv_caches(document: Document) -> Document:
    graph = document.graph
    inputs, outputs, assignments = [*graph.parameters], [*graph.results], []
    for targets, value in graph.assignments:
        if isinstance(value, Invocation) and value.operator == _OPERATOR:
            arguments = dict(zip(_ARGUMENTS, value.positional, strict=False)) | dict(value.named)
            new, name, axis, dtype, shape = map(arguments.get, _ARGUMENTS)
            if not isinstance(name, str) or None in (new, axis, dtype, shape):
                raise ModelError(f"a KV cache needs the arguments {', '.join(_ARGUMENTS)}")
            past = name if name.startswith("past") else f"past.{name}"
            if past in inputs:
                raise ModelError(f"the KV cache {name!r} has the name of another, or of an input")
            inputs.append(past)
            outputs.append(present := re.sub("^past(_key_values)?", "present", past))
            declaration = Invocation("external", (), {"shape": shape, "datum_type": dtype})
            joined = Invocation("concat", ([Name(past), new], axis))
            assignments += [Assignment(Name(past), declaration), Assignment(Name(present), joined)]
            value = Name(present)
        assignments.append(Assignment(targets, value))
    exposed = graph._replace(parameters=inputs, results=outputs, assignments=assignments)
    return document._replace(graph=exposed)
