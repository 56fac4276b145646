"""Names and numbers, as people are shown them."""

_PREFIXES = ("", "k", "M", "G", "T", "P")


def printable(text: str) -> str:
    """With escapes spelled out for what a terminal would obey, or a page would hide or reorder."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_si_prefix(number: object, unit: str) -> str:
    """Such as `8.18 GFLOP`. What depends on data is shown as that."""
    if not isinstance(number, int | float):
        return "depends on the data"
    power = min((len(f"{number:.0f}") - 1) // 3, len(_PREFIXES) - 1)
    return f"{number / 1000**power:.4g} {_PREFIXES[power]}{unit}"
