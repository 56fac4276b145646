"""The elementwise operators that NNEF and the IR both have, for the reader and the writer."""


def _titled(names: str) -> dict[str, str]:
    return {name: name.title() for name in names.split()}


# By NNEF's names.
UNARY = _titled(
    "exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh abs sign neg not floor "
    "ceil sqrt relu sigmoid"
)
BINARY = _titled("add sub mul div pow min max and or") | {
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
}
