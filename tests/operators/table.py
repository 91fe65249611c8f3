"""The table: every op that is tested, with PyTorch's own samples where it has any."""

import torch

from tests.operators import samples
from tests.operators.cases import Row

FLOATS = (torch.float32, torch.float16)


def op_infos(names, **options):
    return [Row(name, **options) for name in names.split()]


def written(*functions, **options):
    return [Row(function.__name__, function, **options) for function in functions]


def in_eval_mode(call):
    return not (call.kwargs.get("training") or call.kwargs.get("dropout_p"))


def values_at_indices(position, default):
    """Which of several equal elements is chosen is open, so indices are judged by what they point to."""

    def canonical(call, inputs, outputs):
        if len(outputs) == 1 or not inputs[0].ndim:
            return outputs
        dim = call.kwargs.get("dim", call.args[position] if len(call.args) > position else default)
        values, indices = outputs
        if indices.ndim < inputs[0].ndim:
            values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
        pointed = inputs[0].cpu().gather(dim, indices.cpu())
        repeats = indices.sort(dim).values.diff(dim=dim) == 0
        if call.args[4:] == (False,):  # top-k, unsorted
            values, pointed = values.sort(dim).values, pointed.sort(dim).values
        return values, pointed, repeats

    return canonical


def sorted_by_indices(call, inputs, outputs):
    if call.kwargs.get("stable") or not inputs[0].ndim:
        return outputs
    dim = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else -1)
    indices = outputs[-1].cpu()
    return outputs[:-1], inputs[0].cpu().gather(dim, indices), indices.sort(dim).values


ROWS = [
    # Arithmetic and maths
    *op_infos("""abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp clamp_max
        clamp_min copysign cos cosh deg2rad div.no_rounding_mode div.floor_rounding div.trunc_rounding erf
        erfc exp exp2 expm1 floor floor_divide fmax fmin fmod frac heaviside hypot ldexp lerp log log10
        log1p log2 logaddexp logaddexp2 logit max.binary maximum min.binary minimum mul nan_to_num neg pow
        rad2deg reciprocal remainder round round.decimals_3 rsqrt rsub sgn sigmoid sign signbit sin sinc
        sinh special.entr special.ndtr special.xlog1py sqrt square sub tan tanh true_divide trunc xlogy"""),
    # Comparisons and logic
    *op_infos("""bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor eq
        ge gt isclose isfinite isin isinf isnan isneginf isposinf isreal le logical_and logical_not
        logical_or logical_xor lt masked_fill ne tril triu where"""),
    *written(samples.scalar_operands, samples.large_integers, samples.special_values),
    # Activations
    *op_infos("""celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax
        logsigmoid mish prelu relu relu6 selu silu softmax softplus softshrink threshold"""),
    *op_infos("rrelu", applies=in_eval_mode),
    # Reductions, scans and order
    *op_infos("""all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod
        cumsum cumulative_trapezoid diff dist linalg.vector_norm logcumsumexp logsumexp
        max.reduction_no_dim max.reduction_with_dim mean min.reduction_no_dim min.reduction_with_dim msort
        nanmean nansum norm prod renorm std std.unbiased std_mean sum sum_to_size trace trapezoid var
        var.unbiased var_mean"""),
    *op_infos("bucketize", rigid=1),
    *op_infos("searchsorted", rigid=0),
    *op_infos("sort argsort", canonical=sorted_by_indices),
    *op_infos("topk kthvalue", canonical=values_at_indices(2, -1)),
    *op_infos("median nanmedian", canonical=values_at_indices(1, -1)),
    *written(samples.ties, samples.long_sums),
    *written(samples.chained_reductions, samples.model_sizes, dtypes=(*FLOATS, torch.int64)),
    *written(samples.bfloat16_values, dtypes=FLOATS[:1]),
    # Products and distances
    *op_infos("""addbmm addmm addmv addr baddbmm bilinear bmm cdist cosine_similarity dot einsum inner
        kron linalg.cross linalg.multi_dot linalg.vander linalg.vecdot linear matmul mm mv normalize outer
        pairwise_distance tensordot vdot"""),
    # At the samples' own scale the logits reach 100, where TF32's rounding moves the weights by 5%.
    *op_infos("scaled_dot_product_attention", applies=in_eval_mode, scale=1 / 8),
    # Shapes
    *op_infos("""T atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to
        cartesian_prod cat channel_shuffle chunk clone column_stack diag diag_embed diagflat diagonal
        dsplit dstack expand expand_as flatten flip fliplr flipud hsplit hstack mT
        meshgrid.list_of_tensors movedim narrow permute pixel_shuffle pixel_unshuffle ravel repeat reshape
        reshape_as roll rot90 select slice split split.list_args split_with_sizes squeeze squeeze.multiple
        stack t tile transpose unbind unflatten unfold unsqueeze view view_as vsplit vstack
        nn.functional.unfold"""),
    *written(samples.casts, samples.repeats, samples.tensor_splits, samples.folds),
    # Indexing
    *op_infos("""diagonal_scatter gather index_add index_fill index_reduce.amax index_reduce.mean
        index_reduce.prod index_select masked_scatter scatter_add scatter_reduce.amax scatter_reduce.amin
        scatter_reduce.mean scatter_reduce.prod scatter_reduce.sum select_scatter slice_scatter take
        take_along_dim"""),
    *op_infos("index_copy index_put put scatter", rigid=1),
    *op_infos("embedding embedding_bag", applies=lambda call: call.kwargs.get("max_norm") is None),
    *written(samples.advanced_indexing, samples.assignments, samples.one_hots),
    # Factories
    *op_infos("""arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like
        scalar_tensor zeros zeros_like"""),
    *written(samples.sized_factories),
    # Layers
    *op_infos("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", weights=True),
    *op_infos("""adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
        max_pool3d"""),
    *op_infos("max_unpool2d max_unpool3d"),
    *op_infos("group_norm layer_norm local_response_norm native_layer_norm rms_norm"),
    *op_infos("batch_norm instance_norm"),
    *written(samples.norms_in_eval_mode, dtypes=FLOATS),
    *op_infos("""constant_pad_nd grid_sample interpolate.area interpolate.bicubic interpolate.bilinear
        interpolate.linear interpolate.nearest interpolate.nearest-exact interpolate.trilinear
        pad.circular pad.constant pad.reflect pad.replicate"""),
    *written(
        samples.lstms, samples.grus, samples.rnns, samples.volume_deconvolutions, weights=True, dtypes=FLOATS
    ),
    *written(samples.cells, samples.affine_grids, dtypes=FLOATS),
    *written(samples.antialiased_resizes, samples.inner_spellings, dtypes=FLOATS),
    # Losses
    *op_infos("""binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
        hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss"""),
]
