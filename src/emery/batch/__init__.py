"""Run a model on the rows of a data set. Needs the extra `batch`.

Rows pass through these forms:

- a `Span` of a data set is read as a table (`_datasets`);
- each of its columns is split into `Block`s, of the rows whose cells have one shape (`_blocks`);
- the blocks of all inputs are aligned into `Group`s, and those of consecutive rows make a `Chunk`
  (`_cells`, `_feeder`);
- a group is cut into calls, whose results and errors collect in an `Outcome` (`_rows`);
- that becomes columns again (`_columns`), and with the span's other columns a `Part` (`_parts`).
"""

from importlib.util import find_spec

from emery.base.extras import missing_extra

if not find_spec("pyarrow"):
    raise missing_extra("batch", "a data set")

from emery.batch._predictor import Predictor
from emery.tools.data.images import ImageOptions

__all__ = ["ImageOptions", "Predictor"]
