"""Transpose tensors of any rank between NHWC and NCHW, the layout of ONNX's operators."""

from emery.ops.terms import Term


def to_nchw(x: Term, channels_last: int = 1) -> Term:
    """Transpose NHWC to NCHW, if `channels_last` is set."""
    rank = x.value.rank
    return x.transpose(0, rank - 1, *range(1, rank - 1)) if channels_last else x


def to_nhwc(x: Term, channels_last: int = 1) -> Term:
    """Transpose NCHW back to NHWC, if `channels_last` is set."""
    return x.transpose(0, *range(2, x.value.rank), 1) if channels_last else x
