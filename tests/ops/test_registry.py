"""The families of operators are imported on demand."""

import pytest

from scripts import index_operators
from tests.support.process import run_python


def test_a_common_model_loads_no_rare_family():
    source = """
        emery.load("src/emery/cli/demo_data/digits.onnx", backend="reference")
        rare = ("emery.ops.ml", "emery.ops.microsoft", "emery.ops.signal", "numpy.random")
        print([name for name in rare if name in sys.modules])
    """
    assert run_python(source) == "[]"


def test_a_lookup_imports_only_its_family():
    source = """
        from emery.ops import OPERATORS
        OPERATORS["ml:Scaler"]
        print([name in OPERATORS.loaded for name in ("ml:Scaler", "ml:ZipMap", "RoiAlign")])
    """
    assert run_python(source) == "[True, False, False]"


@pytest.mark.parametrize(
    ("path", "families"),
    [
        (index_operators.INDEX, "names_by_family"),
        (index_operators.LOWERING_INDEX, "lowered_by_family"),
    ],
)
def test_the_index_of_families_is_current(path, families):
    index = run_python(f"from scripts.index_operators import *; print(index({families}()))")
    assert index == path.read_text().strip(), "run scripts/index_operators.py"


def test_a_rare_operator_is_found_and_changes_no_common_one():
    source = """
        from emery.ops import OPERATORS
        common = dict(OPERATORS.loaded)
        data = emery.ModelData().add_node("com.microsoft.QuickGelu", ["x"], ["y"])
        print(emery.load(data, inputs={"x": "1"})([0.0]), len(OPERATORS.loaded) > len(common))
        print([name for name, op in common.items() if OPERATORS[name] is not op])
    """
    assert run_python(source).splitlines() == ["[0.] True", "[]"]


def test_a_custom_operator_comes_before_one_that_is_loaded_later():
    source = """
        emery.register_op("RoiAlign", lambda x: -x)
        print(emery.functional.roi_align(np.float32([1])))
    """
    assert run_python(source) == "[-1.]"
