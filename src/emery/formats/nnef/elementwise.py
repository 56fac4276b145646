"""The names of the elementwise operators in NNEF and in the IR, for the reader and the writer."""


def _title_cased(names: str) -> dict[str, str]:
    return {name: name.title() for name in names.split()}


# These map NNEF's names to the IR's, and are both read and written.
_UNARY = _title_cased(
    "exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh abs sign neg not floor "
    "ceil sqrt relu sigmoid"
)
_BINARY = _title_cased("add sub mul div pow min max and or") | {
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
}

# The writer's table, from the IR's names to NNEF's.
NNEF_NAMES = {op_type: name for name, op_type in (_UNARY | _BINARY).items()} | {"Where": "select"}

# The reader's tables add the names that are only read. The reader negates the result of "ne".
UNARY = _UNARY | {
    "softplus": "Softplus",
    "copy": "Identity",
    "rcp": "Reciprocal",
    "recip": "Reciprocal",
    "silu": "Swish",
    "tract_core_silu": "Swish",
    "tract_core_erf": "Erf",
    "tract_core_hard_swish": "HardSwish",
    "tract_core_round_even": "Round",
    "tract_core_is_nan": "IsNaN",
    "tract_core_gelu_exact": "Gelu",
    "tract_transformers_silu": "Swish",
}
BINARY = _BINARY | {"ne": "Equal", "tract_core_xor": "Xor"}
