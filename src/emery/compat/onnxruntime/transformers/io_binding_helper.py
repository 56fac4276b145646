"""Convert onnxruntime's names of types, such as "tensor(float)"."""

import functools
from typing import Any

from emery.compat.onnxruntime._descriptions import tensor_dtype


class TypeHelper:
    """The two conversions that optimum calls, for every input and output of every run."""

    @staticmethod
    @functools.cache
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return tensor_dtype(ort_type).type

    @staticmethod
    @functools.cache
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        name = tensor_dtype(ort_type).name
        if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
            raise ValueError(f"PyTorch has no type for {ort_type!r}")
        return dtype
