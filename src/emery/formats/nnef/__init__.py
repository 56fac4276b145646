"""The NNEF front end and writer. They need the extra `nnef`."""

from emery.formats.nnef.source import NnefSource
from emery.formats.nnef.writing import write_nnef

__all__ = ["NnefSource", "write_nnef"]
