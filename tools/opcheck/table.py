"""One call of every operator that has a rule. Those that take the same arguments share a row."""

from dataclasses import dataclass
from math import prod

import torch
import torch._inductor.inductor_prims  # Defines the prims::fma of Dynamo's graphs.
from torch.utils._pytree import tree_map_only

from tools.opcheck.calls import Call


@dataclass(frozen=True)
class Data:
    """A random tensor, made in each dtype under test."""

    shape: tuple
    positive: bool

    def make(self, dtype):
        values = torch.rand(self.shape) * 3 + 1 if self.positive else torch.randn(self.shape)
        if dtype.is_floating_point:
            return values.to(dtype)
        return (values * 3).long().to(dtype)


DTYPE = object()  # Stands for the dtype under test.


def x(*shape):
    return Data(shape, positive=False)


def positive(*shape):
    return Data(shape, positive=True)


def row(names, *args, **kwargs):
    return [(name, args, kwargs) for name in names.split()]


M, V, BATCH, IMAGE, VOLUME = x(3, 19), x(19), x(2, 3, 19), x(2, 4, 7, 9), x(2, 4, 5, 6, 7)
MASK = torch.arange(57).view(3, 19) % 4 == 1
ROWS, COLUMNS = torch.tensor([2, 0]), torch.tensor([[18, 0, 5], [1, 4, 7]])
STATS = (V, V, V, positive(19))
HEADS = x(2, 4, 5, 8)
PROJECTIONS = (8, 2, x(24, 8), x(24), x(8, 8), x(8))
HIDDEN_KEYS = torch.tensor([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]]).bool()
CPU = torch.device("cpu")
CLASSES, PIXEL_CLASSES = torch.tensor([18, 5, 0]), torch.arange(126).view(2, 7, 9) % 4


def places(image):
    """The indices that a max pool gives when each window is one element."""
    return torch.zeros(image.shape).long() + torch.arange(prod(image.shape[2:])).view(
        image.shape[2:]
    )


def recurrent(gates):
    """Two bidirectional layers from 3 features to 4, batch first."""
    layers = [[x(4 * gates, n), x(4 * gates, 4), x(4 * gates), x(4 * gates)] for n in (3, 3, 8, 8)]
    return [weight for layer in layers for weight in layer], True, 2, 0.0, False, True, True


def cell(gates):
    return x(4 * gates, 3), x(4 * gates, 4), x(4 * gates), x(4 * gates)


POINTWISE = [
    row("abs absolute neg negative sign sgn square reciprocal deg2rad rad2deg nan_to_num", M),
    row("floor ceil round trunc fix frac", M),
    row("exp exp2 expm1 log log1p log2 log10 sqrt rsqrt erf erfc lgamma sinc logit", M),
    row("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", M),
    row("arcsin arccos arctan arcsinh arccosh arctanh", M),
    row("special_expm1 special_log1p special_erf special_erfc special_gammaln special_exp2", M),
    row("special_sinc special_logit special_ndtr special_expit", M),
    row("relu relu6 sigmoid silu gelu hardsigmoid hardswish leaky_relu elu celu selu", M),
    row("mish softplus hardshrink softshrink log_sigmoid", M),
    row("gelu", M, approximate="tanh"),
    row("hardtanh threshold clamp clip", M, 1, 2),
    row("prelu", BATCH, x(3)),
    row("glu", IMAGE, 1),
    row("dropout feature_dropout alpha_dropout feature_alpha_dropout", M, 0.5, False),
    row("add sub subtract rsub mul multiply div divide true_divide floor_divide", M, positive(19)),
    row("add sub rsub mul div floor_divide fmod remainder pow clamp_min clamp_max", M, 3),
    row("fmod remainder pow xlogy special_xlog1py", M, positive(19)),
    row("maximum minimum max min fmax fmin atan2 arctan2 hypot copysign heaviside", M, V),
    row("logaddexp logaddexp2", M, V),
    row("addcmul addcdiv prims::fma lerp clamp", M, V, positive(3, 1)),
    row("eq ne lt le gt ge not_equal less less_equal greater greater_equal", M, V),
    row("eq ne lt le gt ge", M, 1),
    row("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", M, V),
    row("__and__ __or__ __xor__", M, V),
    row("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", M, V),
    row("logical_not bitwise_not isnan isinf isfinite isposinf isneginf signbit", M),
    row("where", MASK, M, V),
    row("masked_fill", M, MASK, 1),
]

MOVEMENT = [
    row("view reshape _unsafe_view", BATCH, [6, -1]),
    row("view_as reshape_as", BATCH, x(19, 6)),
    row("expand broadcast_to", M, [2, -1, 19]),
    row("expand_as", V, M),
    row("detach alias flatten squeeze t numpy_T mT mH adjoint diagonal unbind", M),
    row("unflatten", IMAGE, 1, [2, -1]),
    row("unsqueeze", M, -2),
    row("permute", BATCH, [2, 0, 1]),
    row("transpose swapdims swapaxes movedim moveaxis select", BATCH, 2, 0),
    row("slice", M, 1, 2, -1, 3),
    row("narrow unfold", M, 1, 4, 3),
    row("split unsafe_split chunk unsafe_chunk tensor_split", M, 4, 1),
    row("split_with_sizes unsafe_split_with_sizes", M, [5, 14], 1),
    row("broadcast_tensors cat concat concatenate stack", [M, M]),
    row("meshgrid", [V, x(3)], indexing="xy"),
    row("clone contiguous resolve_conj resolve_neg lift_fresh zero triu tril", M),
    row("to _to_copy", M, dtype=torch.float16),
    row("type_as", M, MASK),
    row("copy", M, V),
    row("fill", M, 1),
    row("alias_copy detach_copy diagonal_copy squeeze_copy t_copy unbind_copy lift_fresh_copy", M),
    row("view_copy", BATCH, [6, -1]),
    row("expand_copy", M, [2, -1, 19]),
    row("permute_copy", BATCH, [2, 0, 1]),
    row("transpose_copy select_copy", BATCH, 2, 0),
    row("slice_copy unfold_copy", M, 1, 4, 9),
    row("split_copy unsqueeze_copy", M, 2),
    row("split_with_sizes_copy", M, [5, 14], 1),
    row("slice_scatter", M, x(3, 6), 1, 2, -1, 3),
    row("select_scatter", BATCH, x(2, 19), 1, -2),
    row("diagonal_scatter", M, x(3), 4),
    row("prims::convert_element_type", M, torch.float16),
    row("as_strided", M, [4, 2, 5], [7, 0, 3]),
    row("as_strided_scatter", M, x(4, 5), [4, 5], [1, 6]),
    row("diff", M, 2, 1, x(3, 1), x(3, 2)),
    row("repeat tile", M, [2, 1, 3]),
    row("repeat_interleave", M, 3, 1),
    row("flip", BATCH, [0, 2]),
    row("roll", M, [1, -4], [0, 1]),
    row("pad constant_pad_nd", IMAGE, [2, -1, 0, 3]),
    row("pad", IMAGE, [2, 1, 0, 3], "circular"),
    row("reflection_pad1d replication_pad1d", BATCH, [2, 1]),
    row("reflection_pad2d replication_pad2d", IMAGE, [2, 1, 0, 3]),
    row("reflection_pad3d replication_pad3d", VOLUME, [2, 1, 0, 3, 1, 1]),
    row("pixel_shuffle pixel_unshuffle channel_shuffle", x(2, 4, 6, 8), 2),
]

FACTORIES = [
    row("zeros ones empty", [3, 19]),
    row("full", [3, 19], 2),
    row("zeros_like ones_like empty_like _shape_as_tensor", M),
    row("full_like", M, 1),
    row("new_zeros new_ones new_empty", M, [2, 5]),
    row("new_full", M, [2, 5], 1),
    row("scalar_tensor arange eye", 19),
    row("arange linspace", 0.5, 40, 3),
    row("empty_strided", [3, 19], [1, 3]),
    row("new_empty_strided", M, [2, 5], [1, 2]),
    row("prims::iota", 19, start=3, step=-2, dtype=torch.int32, device=CPU, requires_grad=False),
]

REDUCTIONS = [
    row("sum nansum prod mean var std var_mean std_mean max min aminmax any all norm", M),
    row("sum mean amax amin logsumexp special_logsumexp count_nonzero", BATCH, [0, 2]),
    row("max min argmax argmin cumsum cumprod cummax cummin sort argsort", M, 1),
    row("linalg_vector_norm linalg_norm", M, 3, [1]),
    row("topk", M, 4),
]

INDEXING = [
    row("embedding", x(19, 5), COLUMNS),
    row(
        "embedding_bag _embedding_bag _embedding_bag_forward_only",
        x(19, 5),
        COLUMNS.flatten(),
        torch.tensor([0, 2, 2, 5]),
        False,
        1,
    ),
    row("index_select", M, 0, ROWS),
    row("gather", M, 1, COLUMNS),
    row("take", M, COLUMNS),
    row("index _unsafe_index", BATCH, [None, ROWS[:, None], -COLUMNS]),
    row("one_hot", COLUMNS, 19),
    row("scatter scatter_add", M, 1, COLUMNS, M),
    row("scatter_reduce", M, 1, COLUMNS // 8, M, "mean", include_self=False),
    row("index_add index_copy", M, 0, ROWS, x(2, 19)),
    row("index_reduce", M, 0, ROWS, x(2, 19), "amax"),
    row("index_fill", M, 0, ROWS, 1),
    row("index_put _index_put_impl _unsafe_index_put", M, [ROWS * 0], V, True),
    row("index_put", M, [MASK], x()),
    row("masked_scatter", M, MASK, V),
]

LAYERS = [
    row("linear", BATCH, x(5, 19), x(5)),
    row("matmul linalg_matmul bmm", BATCH, x(2, 19, 5)),
    row("mm", M, x(19, 5)),
    row("mv", M, V),
    row("dot vdot outer ger", V, V),
    row("addmm", x(5), M, x(19, 5), beta=2, alpha=3),
    row("addmv", x(3), M, V),
    row("baddbmm addbmm", x(3, 5), BATCH, x(2, 19, 5)),
    row("einsum", "...ik,jk,j->i...", [BATCH, x(5, 19), x(5)]),
    row("conv1d", BATCH, x(5, 3, 4), x(5), [2], [1]),
    row("conv2d", IMAGE, x(6, 2, 3, 2), x(6), [1, 1], "same", [2, 1], 2),
    row("conv3d", VOLUME, x(3, 4, 2, 3, 3)),
    row("conv_transpose1d", BATCH, x(3, 5, 4), x(5), [3], [1], [2]),
    row("conv_transpose2d", IMAGE, x(4, 3, 3, 4), None, [2, 2], [1, 0], [1, 0], 2, [1, 2]),
    row("conv_transpose2d", x(3, 4, 1, 1), x(4, 3, 2, 5), x(6), [3, 1], [0, 0], [2, 0], 2),
    row("conv_transpose3d", VOLUME, x(4, 3, 2, 2, 2), x(3), [2, 1, 2]),
    row("convolution", IMAGE, x(4, 1, 3, 3), None, [2], [1], [1], False, [0], 4),
    row("_convolution", IMAGE, x(5, 4, 1, 1), x(5), [1], [0], [1], False, [0], 1, *[False] * 4),
    row("_convolution_mode", IMAGE, x(5, 4, 2, 2), None, [1, 1], "valid", [1, 1], 1),
    row("max_pool1d max_pool1d_with_indices avg_pool1d", BATCH, [3], [2], [1]),
    row("max_pool2d max_pool2d_with_indices avg_pool2d", IMAGE, [3], [2], [1], ceil_mode=True),
    row("max_pool3d max_pool3d_with_indices avg_pool3d", VOLUME, [2, 3, 2]),
    row("adaptive_avg_pool1d adaptive_max_pool1d", BATCH, [4]),
    row("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d", IMAGE, [4, 3]),
    row("adaptive_avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d", VOLUME, [1, 3, 9]),
    row(
        "convolution_backward",
        *(x(2, 6, 4, 5), IMAGE, x(6, 2, 3, 2), [6]),
        *([2, 2], [1, 1], [1, 1], False, [0, 0], 2, [True] * 3),
    ),
    row(
        "max_pool2d_with_indices_backward",
        *(x(2, 4, 7, 9), IMAGE, [1, 1], [1, 1], [0, 0], [1, 1], False, places(IMAGE)),
    ),
    row(
        "max_pool3d_with_indices_backward",
        *(VOLUME, VOLUME, [1] * 3, [1] * 3, [0] * 3, [1] * 3, False, places(VOLUME)),
    ),
    row("adaptive_max_pool2d_backward", IMAGE, IMAGE, places(IMAGE)),
    row("adaptive_max_pool3d_backward", VOLUME, VOLUME, places(VOLUME)),
    row("avg_pool2d_backward", x(2, 4, 4, 5), IMAGE, [3, 3], [2, 2], [1, 1], False, False, None),
    row("avg_pool3d_backward", x(2, 4, 2, 3, 3), VOLUME, [2] * 3, [], [0] * 3, False, True, 3),
    row("_adaptive_avg_pool2d_backward", x(2, 4, 4, 11), IMAGE),
    row("_adaptive_avg_pool3d_backward", x(2, 4, 1, 4, 3), VOLUME),
    row("im2col", IMAGE, [2, 3], [2, 1], [1, 2], [1, 2]),
    row("upsample_nearest1d _upsample_nearest_exact1d", BATCH, [30]),
    row("upsample_nearest2d _upsample_nearest_exact2d", IMAGE, None, [2.0, 1.7]),
    row("upsample_nearest3d _upsample_nearest_exact3d", VOLUME, [3, 9, 7]),
    row("upsample_linear1d", BATCH, [30], True),
    row("upsample_bilinear2d upsample_bicubic2d", IMAGE, [16, 5], False),
    row("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", IMAGE, [10, 4], False),
    row("upsample_trilinear3d", VOLUME, [3, 9, 7], False),
    row("grid_sampler grid_sampler_2d", IMAGE, x(2, 3, 5, 2), 0, 0, False),
    row("grid_sampler_3d", VOLUME, x(2, 2, 3, 5, 3), 0, 2, True),
    row("layer_norm", M, [19], V, V),
    row("native_layer_norm", BATCH, [3, 19], M, None, 1e-5),
    row("rms_norm _fused_rms_norm", M, [19], V, None),
    row("native_group_norm", IMAGE, x(4), x(4), 2, 4, 63, 2, 1e-5),
    row("batch_norm instance_norm", x(2, 19, 3), *STATS, False, 0.1, 1e-5, False),
    row("native_batch_norm", x(4, 19, 3), V, V, None, None, True, 0.1, 1e-5),
    row("_native_batch_norm_legit", x(4, 19, 3), V, V, True, 0.1, 1e-5),
    row("_native_batch_norm_legit_functional", x(4, 19, 3), *STATS, True, 0.1, 1e-5),
    row("_native_batch_norm_legit_no_training", x(2, 19, 3), *STATS, 0.1, 1e-5),
    row(
        "native_batch_norm_backward",
        *(x(4, 19, 3), x(4, 19, 3), V, None, None, V, positive(19), True, 1e-5, [True] * 3),
    ),
    row("group_norm", IMAGE, 2, x(4), x(4)),
    row("_weight_norm", M, x(3, 1)),
    row("cosine_similarity", M, V),
    row("softmax log_softmax special_softmax special_log_softmax _safe_softmax", BATCH, 1),
    row("_softmax _log_softmax", M, 1, False),
    row("scaled_dot_product_attention", HEADS, HEADS, HEADS, ~HIDDEN_KEYS[:, None, None]),
    row(
        "scaled_dot_product_attention", HEADS, *[x(2, 2, 7, 8)] * 2, None, 0, True, enable_gqa=True
    ),
    row("_scaled_dot_product_flash_attention_for_cpu", HEADS, *[x(2, 2, 7, 8)] * 2, 0.0, True),
    row("_scaled_dot_product_flash_attention_for_cpu", *[HEADS] * 3, attn_mask=x(2, 1, 5, 5)),
    row("nll_loss_forward", M, CLASSES, positive(19), 1, 5),
    row("nll_loss2d_forward", IMAGE, PIXEL_CLASSES, None, 0, 2),
    row("_native_multi_head_attention", *[x(2, 5, 8)] * 3, *PROJECTIONS, HIDDEN_KEYS, mask_type=1),
    row(
        "_transformer_encoder_layer_fwd",
        x(2, 5, 8),
        *PROJECTIONS,
        True,
        False,
        1e-5,
        *[x(8)] * 4,
        x(9, 8),
        x(9),
        x(8, 9),
        x(8),
    ),
    row("lstm", x(2, 5, 3), [x(4, 2, 4)] * 2, *recurrent(4)),
    row("gru", x(2, 5, 3), x(4, 2, 4), *recurrent(3)),
    row("rnn_tanh rnn_relu", x(2, 5, 3), x(4, 2, 4), *recurrent(1)),
    row("lstm_cell", x(2, 3), [x(2, 4)] * 2, *cell(4)),
    row("gru_cell", x(2, 3), x(2, 4), *cell(3)),
    row("rnn_tanh_cell rnn_relu_cell", x(2, 3), x(2, 4), *cell(1)),
]

GRADIENTS = [
    row("gelu_backward silu_backward sigmoid_backward tanh_backward", M, M),
    row("gelu_backward", M, M, approximate="tanh"),
    row("threshold_backward", M, M, 1),
    row("_softmax_backward_data _log_softmax_backward_data", BATCH, BATCH, 1, DTYPE),
    row("native_layer_norm_backward", M, M, [19], x(3, 1), positive(3, 1), V, V, [True] * 3),
    row("nll_loss_backward", x(), M, CLASSES, positive(19), 1, 5, positive()),
    row("nll_loss2d_backward", x(2, 7, 9), IMAGE, PIXEL_CLASSES, None, 0, 2, positive()),
    row("embedding_dense_backward", BATCH, COLUMNS % 4, 5, 2, True),
    row("slice_backward", x(3, 6), [3, 19], 1, 2, -1, 3),
    row("select_backward", M, [3, 4, 19], 1, -2),
    row("diagonal_backward", x(3), [3, 19], 4, 0, 1),
]

LIST = [M, V]
LISTS = [
    row("_foreach_abs _foreach_neg _foreach_reciprocal _foreach_sign", LIST),
    row("_foreach_rsqrt _foreach_sqrt _foreach_norm", LIST),
    row("_foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_pow", LIST, 3),
    row("_foreach_add _foreach_sub", LIST, LIST, alpha=2),
    row("_foreach_mul _foreach_div", LIST, positive()),
    row("_foreach_maximum _foreach_minimum _foreach_copy", LIST, LIST),
    row("_foreach_clamp_min _foreach_clamp_max _foreach_mul", LIST, [1, 2]),
    row("_foreach_pow", 2, [positive(3), positive()]),
    row("_foreach_addcmul _foreach_addcdiv", LIST, LIST, [positive(19)] * 2, [2, 3]),
    row("_foreach_lerp", LIST, LIST, 0.1),
]

SCALES, ZERO_POINTS = torch.tensor([0.02, 0.5, 0.004]), torch.tensor([3, 0, 100], dtype=torch.int32)
ON, OFF = torch.tensor([1]), torch.tensor([0])
FAKE_QUANTIZATION = [
    row(
        "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask",
        M,
        0.02,
        3,
        0,
        255,
    ),
    row("fake_quantize_per_tensor_affine", M, SCALES[:1], ZERO_POINTS[:1], -128, 127),
    row(
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
        M,
        SCALES[:1],
        ZERO_POINTS[:1],
        ON,
        0,
        255,
    ),
    row(
        "fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask",
        M,
        SCALES,
        ZERO_POINTS,
        0,
        -128,
        127,
    ),
    row("fake_quantize_per_channel_affine", BATCH, SCALES, ZERO_POINTS + 0.25, 1, 0, 255),
    row("_fake_quantize_learnable_per_tensor_affine", M, SCALES[:1], torch.tensor([2.5]), 0, 15),
    row("_fake_quantize_learnable_per_channel_affine", M, SCALES, ZERO_POINTS + 0.5, 0, 0, 15),
    row(
        "fused_moving_avg_obs_fake_quant",
        M,
        OFF,
        ON,
        -SCALES,
        SCALES * 9,
        torch.ones(3),
        ZERO_POINTS * 0,
        0.01,
        0,
        255,
        0,
        True,
    ),
]

FAMILIES = {
    "Pointwise": POINTWISE,
    "Views and movement": MOVEMENT,
    "Factories": FACTORIES,
    "Reductions and scans": REDUCTIONS,
    "Indexing": INDEXING,
    "Layers": LAYERS,
    "Gradients": GRADIENTS,
    "Lists of tensors": LISTS,
    "Fake quantization": FAKE_QUANTIZATION,
}
CASES = [case for rows in FAMILIES.values() for cases in rows for case in cases]


def call_of(case, dtype):
    name, args, kwargs = case
    args = tuple(dtype if argument is DTYPE else argument for argument in args)
    args, kwargs = tree_map_only(Data, lambda data: data.make(dtype), (args, kwargs))
    space, _, name = name.rpartition("::")
    packet = getattr(getattr(torch.ops, space or "aten"), name)
    overload = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    return Call.of(getattr(packet, overload), args, kwargs)
