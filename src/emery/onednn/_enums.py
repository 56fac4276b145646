"""oneDNN's enumerations. tests/onednn checks every number here against the library's headers."""

from enum import StrEnum, auto
from typing import Self

from emery.base.errors import ModelError, list_names, suggest_names


class _CEnum(StrEnum):
    """A C enumeration. Members are listed in the order of their codes, and equal their names."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        # oneDNN's manual writes MatMul and BiasAdd where its header has matmul and bias_add.
        for member in cls:
            if member.replace("_", "") == str(value).replace("_", "").lower():
                return member
        hint = suggest_names(value, map(str, cls)) or f"it has {list_names(map(str, cls))}"
        raise ModelError(f"oneDNN has no {cls.__name__} {value!r}; {hint}")

    @classmethod
    def from_code(cls, code: int) -> Self:
        """The member at this position. That is its code in C, unless the codes start at 1."""
        return list(cls)[code]

    @property
    def code(self) -> int:
        """The member's value in C."""
        return list(type(self)).index(self)


class Layout(_CEnum):
    """A logical tensor's kind of layout. `any` leaves the choice to oneDNN."""

    undef = auto()
    any = auto()
    strided = auto()
    opaque = auto()


class Property(_CEnum):
    """Whether a logical tensor's data may change between executions, or is constant."""

    undef = auto()
    variable = auto()
    constant = auto()


class Policy(_CEnum):
    """How a graph is partitioned: with fusion, or into one partition per op (debug)."""

    fusion = auto()
    debug = auto()

    @property
    def code(self) -> int:
        """The member's value in C, where the policies start at 1."""
        return super().code + 1


class MathMode(_CEnum):
    """The lower precision, if any, in which oneDNN may compute f32 operations."""

    strict = auto()
    bf16 = auto()
    f16 = auto()
    any = auto()
    tf32 = auto()


class OpKind(_CEnum):
    """The kinds of op. The spellings in oneDNN's manual, such as "MatMul", are accepted too."""

    abs = auto()
    abs_backward = auto()
    add = auto()
    avg_pool = auto()
    avg_pool_backward = auto()
    batch_norm_backward = auto()
    batch_norm_forward_training = auto()
    batch_norm_inference = auto()
    bias_add = auto()
    bias_add_backward = auto()
    clamp = auto()
    clamp_backward = auto()
    concat = auto()
    convolution = auto()
    convolution_backward_data = auto()
    convolution_backward_weights = auto()
    conv_transpose = auto()
    conv_transpose_backward_data = auto()
    conv_transpose_backward_weights = auto()
    dequantize = auto()
    divide = auto()
    dynamic_dequantize = auto()
    dynamic_quantize = auto()
    elu = auto()
    elu_backward = auto()
    end = auto()
    exp = auto()
    gelu = auto()
    gelu_backward = auto()
    hard_swish = auto()
    hard_swish_backward = auto()
    interpolate = auto()
    interpolate_backward = auto()
    layer_norm = auto()
    layer_norm_backward = auto()
    leaky_relu = auto()
    log = auto()
    log_softmax = auto()
    log_softmax_backward = auto()
    matmul = auto()
    maximum = auto()
    max_pool = auto()
    max_pool_backward = auto()
    minimum = auto()
    mish = auto()
    mish_backward = auto()
    multiply = auto()
    prelu = auto()
    prelu_backward = auto()
    quantize = auto()
    reciprocal = auto()
    reduce_l1 = auto()
    reduce_l2 = auto()
    reduce_max = auto()
    reduce_mean = auto()
    reduce_min = auto()
    reduce_prod = auto()
    reduce_sum = auto()
    relu = auto()
    relu_backward = auto()
    reorder = auto()
    round = auto()
    sigmoid = auto()
    sigmoid_backward = auto()
    softmax = auto()
    softmax_backward = auto()
    softplus = auto()
    softplus_backward = auto()
    sqrt = auto()
    sqrt_backward = auto()
    square = auto()
    squared_difference = auto()
    static_reshape = auto()
    static_transpose = auto()
    subtract = auto()
    tanh = auto()
    tanh_backward = auto()
    type_cast = auto()
    wildcard = auto()
    hard_sigmoid = auto()
    hard_sigmoid_backward = auto()
    select = auto()
    pow = auto()
    group_norm = auto()
    gen_index = auto()
    greater_equal = auto()
    rms_norm = auto()
    dropout = auto()


# What 3.2 lacks, and the first version whose headers were seen to have it. The library crashes on
# an op kind that is newer than it is.
ADDED_IN = {
    **dict.fromkeys(("group_norm", "gen_index", "greater_equal", "rms_norm"), (3, 11)),
    **dict.fromkeys(("group_shape", "accumulation_mode"), (3, 11)),
    **dict.fromkeys(("float8_e5m2", "float8_e4m3fn", "int64"), (3, 11)),
    "dropout": (3, 12),
}

CPU_ENGINE = 1
IN_ORDER_STREAM = 1

STATUSES = (
    *("success", "out_of_memory", "invalid_arguments", "unimplemented", "last_impl_reached"),
    *("runtime_error", "not_required", "invalid_graph", "invalid_graph_op", "invalid_shape"),
    "invalid_data_type",
)

# The code of each dtype, by its name in NumPy.
DATA_TYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "int32": 4,
    "int8": 5,
    "uint8": 6,
    "float64": 7,
    "bool": 8,
    "float8_e5m2": 9,
    "float8_e4m3fn": 10,
    "int64": 16,
}

# The first number of each group of attributes, their type, whether each is a list, and their names.
_ATTRIBUTE_GROUPS = (
    (0x01, "f32", False, "alpha beta epsilon max min momentum"),
    (0x20, "f32", True, "scales"),
    (0x30, "s64", False, "axis begin_norm_axis groups"),
    (0x40, "s64", True, "axes dilations dst_shape kernel order output_padding pads_begin pads_end"),
    (0x48, "s64", True, "shape sizes src_shape strides weights_shape zps group_shape"),
    (0x60, "bool", False, "exclude_pad keep_dims keep_stats per_channel_broadcast special_zero"),
    (0x65, "bool", False, "transpose_a transpose_b use_affine use_dst"),
    (0x80, "str", False, "auto_broadcast auto_pad coordinate_transformation_mode data_format mode"),
    (0x85, "str", False, "qtype rounding_type weights_format accumulation_mode"),
)
ATTRIBUTES = {
    name: (code, kind, is_list)
    for first, kind, is_list, names in _ATTRIBUTE_GROUPS
    for code, name in enumerate(names.split(), first)
}
