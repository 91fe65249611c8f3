"""Mixed-precision rules, by op. An op that is not listed keeps its types."""

from __future__ import annotations

from porosx.passes.editing import CONVOLUTIONS, MATRIX_PRODUCTS, PERMUTES, RESHAPES, SPLITS, names

ATTENTION = "aten::scaled_dot_product_attention"

LAYERS = CONVOLUTIONS | names("""linear bilinear scaled_dot_product_attention
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""")

FAST = LAYERS | MATRIX_PRODUCTS | names("embedding")
"""These gain from the low type, so their arguments are cast to it."""

MOVES = (
    RESHAPES
    | PERMUTES
    | SPLITS
    | names("""
    alias clone contiguous expand expand_as broadcast_to repeat tile slice select narrow unbind cat concat
    concatenate stack hstack vstack flip roll pad constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d index index_select gather
    take_along_dim slice_scatter select_scatter diagonal diagonal_scatter tril triu where masked_fill
    pixel_shuffle pixel_unshuffle channel_shuffle unfold im2col repeat_interleave copy
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d amax amin max min maximum minimum""")
)

CARRY_MASKS = MOVES | names("add sub rsub mul")

SQUASHES = names("sigmoid tanh hardsigmoid hardtanh relu6 erf")
"""Their results are small, whatever they are given."""

NEUTRAL = (
    MOVES
    | SQUASHES
    | names("""
    add sub rsub mul div neg abs addcmul lerp clamp clamp_min clamp_max clip
    relu leaky_relu prelu elu selu celu gelu silu mish hardswish glu threshold
    avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d""")
)
"""These are as good in either type, and take that of their arguments."""

NORMS = names("""layer_norm native_layer_norm group_norm native_group_norm instance_norm batch_norm rms_norm
    softmax _softmax _safe_softmax sin cos""")
"""These compute in float32, and their results fit the low type."""

AVERAGES = names("""mean avg_pool3d adaptive_avg_pool3d softplus log_sigmoid upsample_bicubic2d
    grid_sampler grid_sampler_2d grid_sampler_3d""")
"""These compute in float32, and their results fit the low type if their first argument does."""

SPREADS = names("""exp exp2 expm1 pow square log log2 log10 log1p sqrt rsqrt reciprocal sinh cosh tan
    sum nansum prod cumsum cumprod logsumexp log_softmax _log_softmax var std var_mean std_mean
    norm linalg_norm linalg_vector_norm frobenius_norm cdist dist arange linspace logspace""")
"""These compute in float32, and their results need its range or its digits."""

NEEDS_DIGITS = {
    **dict.fromkeys(names("sin cos tan floor ceil round trunc frac remainder fmod floor_divide"), 0),
    **dict.fromkeys(names("affine_grid_generator"), 0),
    **dict.fromkeys(names("grid_sampler grid_sampler_2d grid_sampler_3d polar"), 1),
}
"""The argument that is a position or an angle, of which a 16-bit type keeps too few digits."""
