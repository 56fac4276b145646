"""The public names of onnxruntime that Emery lacks on purpose, and the errors that say why."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from emery.compat.onnxruntime import _errors

Class = TypeVar("Class", bound=type)

_NAMES_BY_REASON = {
    "it has no execution provider but the CPU's": """
        OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpDevice OrtExecutionProviderDevicePolicy
        OrtHardwareDevice OrtHardwareDeviceType OrtSyncStream get_ep_devices
        register_execution_provider_library unregister_execution_provider_library
        InferenceSession.get_input_epdevices InferenceSession.get_provider_graph_assignment_info
        InferenceSession.release_captured_graph InferenceSession.set_ep_dynamic_options
        SessionOptions.add_provider SessionOptions.add_provider_for_devices
        SessionOptions.set_provider_selection_policy
        SessionOptions.set_provider_selection_policy_delegate
    """,
    "it saves compiled models in its own format, with `emery compile`": """
        ModelCompiler OrtCompileApiFlags OrtExternalInitializerInfo OrtEpContextData
        OrtEpContextDataBuffer ModelPackage ModelPackageComponentContext ModelPackageContext
        ModelPackageOptions ModelPackageWriteMode
        SessionOptions.clear_ep_context_data_read_func SessionOptions.set_ep_context_data_read_func
    """,
    "its inputs and outputs are dense": """
        OrtSparseFormat SparseTensor OrtValue.as_sparse_tensor OrtValue.ort_value_from_sparse_tensor
    """,
    "it reads no adapter files; feed an adapter's weights as inputs": """
        AdapterFormat LoraAdapter RunOptions.add_active_adapter
    """,
    "it does no autotuning": """
        InferenceSession.get_tuning_results InferenceSession.set_tuning_results
    """,
    "that takes a class of onnxruntime's extension module; use lists of `OrtValue`": """
        InferenceSession.run_with_ortvaluevector IOBinding.get_outputs_as_ortvaluevector
    """,
    "a load cannot be canceled": "SessionOptions.set_load_cancellation_flag",
    "that describes onnxruntime's own installation": """
        import_capi_exception onnxruntime_validation print_debug_info
    """,
}
REASONS = {name: why for why, names in _NAMES_BY_REASON.items() for name in names.split()}


def omission_error(name: str) -> AttributeError:
    return AttributeError(f"Emery lacks onnxruntime's `{name}`: {REASONS[name]}")


class _OmittedMember:
    """A member that `hasattr` does not find, so that programs which probe for it go on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, *_: object) -> NoReturn:
        raise omission_error(self._name)


def explains_omissions(cls: Class) -> Class:
    """Make each omitted member of a class raise an error that gives the reason."""
    for name in REASONS:
        owner, _, member = name.rpartition(".")
        if owner == cls.__name__:
            setattr(cls, member, _OmittedMember(name))
    return cls


def native_quantizer(name: str) -> Callable[..., NoReturn]:
    """A function that onnxruntime's tools import from its engine, and call only to pack weights."""

    def refuse(*_: Any) -> NoReturn:
        raise _errors.make_error(
            _errors.NotImplemented,
            f"`{name}` is in onnxruntime's engine; use `emery quantize`, or quantize without Emery",
        )

    return refuse
