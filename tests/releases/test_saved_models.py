"""Each format version's saved models open, and give the right results."""

import pytest

import emery
from emery.executable.container import VERSION
from tests.releases.pickle_checks import assert_is_dense_layer
from tests.releases.saved_models import SAVED_FOLDER


def check_external_data(model):
    assert_is_dense_layer(model)
    with pytest.raises(emery.DimensionMismatchError, match="B <= 2"):
        model([[0, 0, 0]] * 3)


def check_tensorflow_folder(model):
    assert model.run({"höhe": [1, -2, 3]})["y"].tolist() == [1, -4, 9]


CHECKS = {
    "external_data": check_external_data,
    "model_data": assert_is_dense_layer,
    "tensorflow_folder": check_tensorflow_folder,
}


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", CHECKS)
def test_saved_model(name, version):
    path = SAVED_FOLDER / f"{name}.v{version}.emery"
    with pytest.warns(UserWarning, match="saved by another version of Emery"):
        CHECKS[name](emery.load(path))
    CHECKS[name](emery.load(path.read_bytes()))
