"""The writer, from the IR to standard NNEF."""

from emery.formats.nnef.writing.container import write_nnef

__all__ = ["write_nnef"]
