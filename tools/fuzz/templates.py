"""The operators of random programs, by family. `Draw` in generate.py explains the placeholders.

A step that eager refuses is drawn again, so a template need not fit every operand.
"""

from tools.fuzz.program import Kind

EXACT, ROUNDED, JUMPY = Kind.EXACT, Kind.ROUNDED, Kind.JUMPY
ATEN = "torch.ops.aten"
FINITE = ".nan_to_num(0.0, 0.0, 0.0)"

POINTWISE = {
    EXACT: [
        "{x} + {y}",
        "{x} - {y}",
        "{constant} - {constant} + {x}",
        "{x} * {y}",
        "{x} + {scalar}",
        "{x} * {scalar}",
        "{x} / ({y}.abs() + 1)",
        "-{x}",
        "{x}.abs()",
        "{x}.relu()",
        "{x}.clamp(-1, {count})",
        "torch.maximum({x}, {y})",
        "torch.minimum({x}, {y})",
        "torch.where({mask}, {x}, {y})",
        "{x}.masked_fill({mask}, {scalar})",
        "{x}.to({floating})",
        "{x} & {y}",
        "{x} ^ {y}",
        "~{x}",
        "{x} << {count}",
        "torch.ones_like({x}) + torch.arange({x}.size(-1))",
    ],
    ROUNDED: [
        "torch.add({x}, {y}, alpha={count})",
        "torch.addcmul({x}, {y}, {like})",
        "{x} / {count}",
        "{x} / {x}.size({dim})",
        "{x}.pow({count})",
        "{x}.clamp(max=4).exp()",
        "({x}.abs() + 1).log()",
        "({x}.abs() + 1).sqrt()",
        "({x}.abs() + 1).rsqrt()",
        "{x}.sigmoid()",
        "{x}.tanh()",
        "{x}.sin()",
        "{x}.cos()",
        "{x}.erf()",
        f"{ATEN}.gelu({{x}})",
        f"{ATEN}.silu({{x}})",
        f"{ATEN}.hardswish({{x}})",
        f"{ATEN}.leaky_relu({{x}}, 0.1)",
    ],
    JUMPY: [
        "{x} < {y}",
        "{x} == {y}",
        "{x} >= {scalar}",
        "torch.where({x} > 0, {x}, {y})",
        "torch.logical_or({x}, {y})",
        "{x}.floor()",
        "{x}.round()",
        "{x}.sign()",
        "torch.remainder({x}, {count})",
        "torch.fmod({x}, {count})",
        "torch.div({x}, {count}, rounding_mode='floor')",
        "{x}.nan_to_num().clamp(0, 100).to({dtype})",
    ],
}

VIEWS = {
    EXACT: [
        "{x}.transpose({dim}, {other_dim})",
        "{x}.permute({order})",
        "{x}[{slices}]",
        "{x}.select({dim}, {end})",
        "{x}.unsqueeze({dim})",
        "{x}.squeeze({dim})",
        "{x}.unsqueeze(0).expand([{count}] + list({x}.shape))",
        "{x}.expand_as({y})",
        "{x}.flatten({dim})",
        "{x}.reshape({x}.size({dim}), -1)",
        "{x}.view(-1, {x}.size(-1))",
        "{x}.unflatten({dim}, [2, -1])",
        "{x}.chunk(2, {dim})[{end}]",
        "{x}.unfold({dim}, {count}, {stride})",
        "{x}.diagonal(0, {dim}, {other_dim})",
        "{x}.contiguous()",
    ]
}

MOVEMENT = {
    EXACT: [
        "{x}.clone()",
        "{x}.contiguous(memory_format=torch.channels_last)",
        "torch.cat([{x}, {like}], {dim})",
        "torch.cat([{like}, {x}[{slices}], {x}], {dim})",
        "torch.stack([{x}, {like}], {dim})",
        "{x}.flip([{dim}])",
        "{x}.roll({count}, {dim})",
        "{x}.repeat({repeats})",
        "{x}.tril({end})",
        "torch.constant_pad_nd({x}, {borders}, {scalar})",
        f"{ATEN}.pad({{x}}, {{edge_padding}})",
        "{x}.gather({dim}, {places})",
        "{x}.index_select({dim}, {rows})",
        "{x}.transpose(0, {dim})[{rows}]",
        "torch.embedding({table}, {places})",
        "{x}.scatter({dim}, {places}, {scalar})",
    ],
    ROUNDED: ["{x}.scatter_add({dim}, {places}, {like})"],
}

WRITES = {
    EXACT: [
        "{x}.add_({y})",
        "{x}.mul_({scalar})",
        "{x}.relu_()",
        "{x}.clamp_(0, {count})",
        "{x}.copy_({like})",
        "{x}.masked_fill_({mask}, {scalar})",
        "{x}[{slices}].fill_({scalar})",
        "{x}[{slices}].mul_({count})",
        "{x}.select({dim}, {end}).zero_()",
    ],
    ROUNDED: ["{x}.sigmoid_()"],
}

REDUCTIONS = {
    EXACT: ["{x}.amax({dims}, {flag})", "{x}.amin({dims}, {flag})"],
    ROUNDED: [
        "{x}.sum()",
        "{x}.sum({dims}, {flag})",
        "{x}.sum(0)",
        "{x}.mean({dims}, {flag})",
        "{x} - {x}.mean({dims}, True)",
        "{x}.var({dims}, False, {flag})",
        "{x}.logsumexp({dims}, {flag})",
        "{x}.cumsum({dim})",
        "{x}.softmax({dim})",
        "{x}.log_softmax({dim})",
        "torch.layer_norm({x}, [{x}.size(-1)], {row}, {row}, 0.1)",
        "torch.group_norm({x}, 1, {channel}, {channel}, 0.1)",
    ],
    JUMPY: [
        "{x}.argmax({dim}, {flag})",
        "{x}.min({dim}, {flag})[{end}]",
        "({x} > 1).any({dim}, {flag})",
        "torch.sort({x}, stable=True, dim={dim}, descending={flag})[{end}]",
    ],
}

PRODUCTS = {
    ROUNDED: [
        "{x} @ {matrix}",
        "{x} @ {like}.transpose(-1, -2)",
        "{x}.transpose(-1, -2) @ {like}",
        "{x} @ {row}",
        f"{ATEN}.linear({{x}}, {{linear}})",
        f"{ATEN}.linear({{x}}, {{linear}}).relu()",
        # Eager's own attention kernels disagree about NaNs, and about scores that overflow.
        f"{ATEN}.scaled_dot_product_attention({{x}}{FINITE}, {{like}}{FINITE}, {{like}}{FINITE},"
        " None, 0.0, {flag})",
    ]
}

WINDOWS = {
    EXACT: [
        "torch.max_pool2d({x}, {pool})",
        f"{ATEN}.upsample_nearest2d({{x}}, None, [2.0, 2.0])",
    ],
    ROUNDED: [
        "torch.conv1d({x}, {conv})",
        "torch.conv2d({x}, {conv})",
        "torch.conv2d({x}, {conv}).relu()",
        "torch.conv2d({x}, {same_conv}) + {x}",
        "torch.conv_transpose2d({x}, {transposed_conv})",
        "torch.batch_norm({x}, {channel}, {channel}, {channel}, {variance}, False, 0., 0.1, False)",
        f"{ATEN}.avg_pool2d({{x}}, {{pool}}, {{flag}}, {{flag}})",
        f"{ATEN}.adaptive_avg_pool2d({{x}}, [{{count}}, {{stride}}])",
        f"{ATEN}.upsample_bilinear2d({{x}}, [5, 4], {{flag}})",
    ],
}

# Each family with its share of the steps.
FAMILIES = [
    (POINTWISE, 6),
    (VIEWS, 4),
    (MOVEMENT, 3),
    (WRITES, 2),
    (REDUCTIONS, 3),
    (PRODUCTS, 2),
    (WINDOWS, 7),
]
