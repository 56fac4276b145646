"""Format names and numbers for display."""

_PREFIXES = ("", "k", "M", "G", "T", "P")


def printable(text: str) -> str:
    """Escape unprintable characters, which could control a terminal, or hide or reorder text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_si_prefix(number: object, unit: str) -> str:
    """Format a quantity like `8.18 GFLOP`. Anything but a number is shown as data-dependent."""
    if not isinstance(number, int | float):
        return "depends on the data"
    power = min((len(f"{number:.0f}") - 1) // 3, len(_PREFIXES) - 1)
    return f"{number / 1000**power:.4g} {_PREFIXES[power]}{unit}"
