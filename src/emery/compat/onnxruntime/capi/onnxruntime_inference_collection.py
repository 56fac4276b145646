"""The module in which onnxruntime defines its Python classes."""

from emery.compat.onnxruntime._devices import OrtDevice, OrtDeviceVendorId
from emery.compat.onnxruntime._session import InferenceSession
from emery.compat.onnxruntime._values import IOBinding, OrtValue, copy_tensors

Session = InferenceSession
