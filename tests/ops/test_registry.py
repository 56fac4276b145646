"""The rarer families of operators are imported on demand."""

from tests.support.process import run_python


def test_a_common_model_loads_no_rare_family():
    source = """
        emery.load("src/emery/cli/demo_data/digits.onnx")
        print([name for name in ("emery.ops.ml", "emery.ops.microsoft") if name in sys.modules])
    """
    assert run_python(source) == "[]"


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
