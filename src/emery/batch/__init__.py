"""Run a model on the rows of a data set. Needs the extra `batch`."""

from importlib.util import find_spec

from emery.base.errors import BackendError

if not find_spec("pyarrow"):
    raise BackendError("batches need the extra `batch`: pip install pyarrow")

from emery.batch._predictor import Predictor
from emery.tools.data.images import ImageOptions

__all__ = ["ImageOptions", "Predictor"]
