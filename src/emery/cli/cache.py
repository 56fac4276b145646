"""`emery cache`: show or clear the cache of compiled models and code."""

from typing import Annotated

from typer import Option

from emery.base.display import with_si_prefix
from emery.base.errors import Error
from emery.cli import options
from emery.cli.terminal import print_line, show_json, show_table
from emery.executable import cache as disk_cache

_KINDS = {"models": disk_cache.MODELS, "routines": disk_cache.CODE}


def cache(
    clear: Annotated[bool, Option("--clear", help="Empty the cache first.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show where the cache of compiled models is, and its size."""
    try:
        folder = disk_cache.folder()
        for entry in list(disk_cache.entries()) if clear else ():
            disk_cache.remove(entry)
        entries = list(disk_cache.entries())
    except OSError as error:
        raise Error(f"cannot {'clear' if clear else 'read'} the cache: {error}") from None
    sizes = {name: [e.size for e in entries if e.kind == kind] for name, kind in _KINDS.items()}
    kinds = {
        name: {
            "files": len(sizes[name]),
            "bytes": sum(sizes[name]),
            "limit": disk_cache.limit(kind),
        }
        for name, kind in _KINDS.items()
    }
    total = sum(entry.size for entry in entries)
    parts = sum(entry.size for entry in entries if entry.kind == disk_cache.PARTS)
    if as_json:
        show_json({"folder": folder, "bytes": total, **kinds, "batch_bytes": parts})
        return
    print_line(f"The cache is in {folder}, and takes {with_si_prefix(total, 'B')}.")
    rows = (
        (name, item["files"], *(with_si_prefix(item[key], "B") for key in ("bytes", "limit")))
        for name, item in kinds.items()
    )
    show_table("", ("compiled", ">files", ">size", ">limit"), rows)
    if parts:
        print_line(f"The finished parts of batches take {with_si_prefix(parts, 'B')} of it.")
