"""`linear_cross_entropy`: the public function and its argument checks."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.arrays import cast
from jaxops.ops.cross_entropy.op import STATISTICS
from jaxops.ops.cross_entropy.xla import LossOptions, Peers

Reduction = Literal["mean", "sum", "none"]

_NAME = STATISTICS.name


@dataclass(frozen=True)
class _Loss:
    """How the loss is made from the logits' statistics."""

    reduction: Reduction
    z_loss: float
    vocabulary: int
    axis_name: Hashable


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
    implementation: Literal["xla"] | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `z = x @ weight + bias`, which are never held whole.

    A token's loss is `lse(z) - (1 - label_smoothing) * z[label] - label_smoothing * mean(z) +
    z_loss * lse(z) ** 2`, where `lse` is the log-sum-exp. A token that is left out costs no
    product and has zero loss and gradient, even if its `x` is NaN.

    >>> x, weight, labels = jnp.ones((3, 4)), jnp.ones((4, 2)), jnp.array([0, 1, -100])
    >>> print(f"{linear_cross_entropy(x, weight, labels):.4f}")
    0.6931

    Args:
        x: `[..., features]`.
        weight: `[features, vocabulary]`.
        labels: integers, `[...]`, which are not shifted. A negative one leaves its token out, and
            one past the vocabulary gives NaN.
        bias: `[vocabulary]`.
        where: broadcasts to `[...]`. False leaves a token out.
        reduction: "mean" over the tokens that are kept (0 if none is), "sum" or "none".
        label_smoothing: the share of the target that is spread evenly over the vocabulary.
        z_loss: the weight of the penalty on the log-sum-exp.
        soft_cap: replace `z` by `soft_cap * tanh(z / soft_cap)`.
        transpose_weight: take `weight` as `[vocabulary, features]`, as a tied embedding is.
        precision: as in `jax.lax.dot_general`.
        compute_dtype: what `x` and `weight` are cast to for the products; by default `x.dtype`.
        axis_name: inside `shard_map` or `pmap`, the axis or axes that split the vocabulary.
            `weight` and `bias` are then one device's slices, and `labels` index the whole.
        implementation: "xla" or None, which are the same.

    Returns:
        A scalar, or `[...]` for "none". It is float32, or float64 for a float64 product.
    """
    requested = dispatch.requested(STATISTICS, implementation)
    transpose_weight = _checks.flag(_NAME, "transpose_weight", transpose_weight)
    operands = _checked(x, weight, labels, bias, where, transpose_weight)
    vocabulary = operands["weight"].shape[0 if transpose_weight else 1] * _axis_size(axis_name)
    smoothing = _checks.number(_NAME, "label_smoothing", label_smoothing, least=0, most=1)
    options = LossOptions(
        label_share=1 - smoothing,
        uniform_share=smoothing / max(vocabulary, 1),
        soft_cap=None if soft_cap is None else _checks.number(_NAME, "soft_cap", soft_cap, above=0),
        transpose_weight=transpose_weight,
        precision=_checks.precision(_NAME, precision),
        compute_dtype=_checks.float_dtype(
            _NAME, "compute_dtype", compute_dtype, operands["x"].dtype
        ),
    )
    loss = _Loss(
        _checks.choice(_NAME, "reduction", reduction, get_args(Reduction)),
        _checks.number(_NAME, "z_loss", z_loss, least=0),
        vocabulary,
        axis_name,
    )
    return _compute(options, loss, requested, operands)


@eager.as_one_program
def _compute(
    options: LossOptions, loss: _Loss, implementation: str | None, operands: dispatch.Operands
) -> jax.Array:
    operands = aligned(options, operands)
    labels = operands["labels"]
    labels = cast(labels, np.int32) if labels.dtype.itemsize < 4 else labels
    keep = labels >= 0
    if "keep" in operands:
        keep &= operands["keep"]
    is_valid = cast(~keep | (labels < loss.vocabulary), np.float32)

    labels = cast(labels, np.int32)
    if loss.axis_name is not None:
        columns = operands["weight"].shape[options.vocabulary_axis]
        labels -= jax.lax.axis_index(loss.axis_name) * columns
    operands = dispatch.vary_alike(operands | {"labels": labels, "keep": keep})
    log_sum_exp, target = dispatch.bind(STATISTICS, options, implementation, **operands)
    if loss.axis_name is not None:
        peers = Peers(loss.axis_name)
        log_sum_exp, target = jnp.where(keep, peers.log_sum_exp(log_sum_exp), 0), peers.sum(target)

    losses = log_sum_exp - target
    if loss.z_loss:
        losses += loss.z_loss * jnp.square(log_sum_exp)
    # 0 / 0 spoils the gradients too, and puts no NaN in a valid call for `debug_nans` to find.
    losses *= cast(is_valid / is_valid, losses.dtype)
    if loss.reduction == "none":
        return losses
    if loss.reduction == "sum":
        return losses.sum()
    return losses.sum() / cast(jnp.maximum(keep.sum(), 1), losses.dtype)


def aligned(options: LossOptions, operands: dispatch.Operands) -> dispatch.Operands:
    """Sharded to agree, with the features whole: partial logits would need an all-reduce a tile.

    Rows and vocabulary are aligned apart, so both may stay split over one mesh axis.
    """
    if "keep" in operands:
        operands = operands | {"keep": jnp.broadcast_to(operands["keep"], operands["labels"].shape)}
    call, values = dispatch.Call.of(STATISTICS, options, None, operands)
    labels = {
        name: tuple(None if axis == "k" else axis for axis in axes)
        for name, axes in zip(call.names, call.labels(values)[0], strict=True)
    }
    result: dispatch.Operands = {}
    for group in (("x", "labels", "keep"), ("weight", "bias")):
        present: dispatch.Operands = {name: operands[name] for name in group if name in operands}
        result |= dispatch.align_labelled(present, [labels[name] for name in present])
    return result


def _axis_size(axis_name: Hashable | None) -> int:
    try:
        return 1 if axis_name is None else jax.lax.axis_size(axis_name)
    except NameError:
        rule = "name an axis of an enclosing shard_map, pmap or vmap"
        fix = "Sharded arrays under jit need none."
        text = _checks.message(_NAME, "axis_name", f"is {axis_name!r}", rule, fix)
        raise ValueError(text) from None


def _checked(
    x: object, weight: object, labels: object, bias: object, where: object, transpose_weight: bool
) -> dispatch.Operands:
    """The operands that are present, as arrays whose shapes agree."""
    x = _checks.rows(_NAME, x)
    weight = _checks.float_array(_NAME, "weight", weight)
    layout = "[vocabulary, features]" if transpose_weight else "[features, vocabulary]"
    shape = weight.shape[::-1] if transpose_weight else weight.shape
    if weight.ndim != 2 or shape[0] != x.shape[-1]:
        rule = f"be {layout} with features = {x.shape[-1]}, since `x` has shape {x.shape}"
        fits_transposed = shape[1:] == x.shape[-1:]
        fix = f"Did you mean transpose_weight={not transpose_weight}?" if fits_transposed else ""
        raise ValueError(_checks.message(_NAME, "weight", f"has shape {weight.shape}", rule, fix))

    labels = _checks.array(_NAME, "labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        found, fix = f"has dtype {labels.dtype}", "Pass token ids, not one-hot rows."
        raise TypeError(_checks.message(_NAME, "labels", found, "be integers", fix))
    if labels.shape != x.shape[:-1]:
        rule = f"have shape {x.shape[:-1]}: one for each row of `x`, whose shape is {x.shape}"
        raise ValueError(_checks.message(_NAME, "labels", f"has shape {labels.shape}", rule))

    operands = {"x": x, "weight": weight, "labels": labels}
    if bias is not None:
        per = f"token of `weight`, which is {layout} with shape {weight.shape}"
        operands["bias"] = _checks.vector(_NAME, "bias", bias, shape[1], per)
    if where is not None:
        fix = 'To weigh tokens, multiply the result of reduction="none".'
        keep = cast(_checks.mask(_NAME, "where", where, fix), bool)
        operands["keep"] = _checks.broadcastable(
            _NAME, "where", keep, labels.shape, "the shape of `labels`"
        )
    return operands
