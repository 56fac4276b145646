"""Random numbers."""

from emery.formats.common import random
from emery.formats.tensorflow.operators.registry import converts

converts("RandomUniform")(random.uniform)
converts("RandomUniformInt")(random.uniform_integers)
converts("RandomStandardNormal")(random.normal)
