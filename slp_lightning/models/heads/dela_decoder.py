"""DELA's decoder in training, where it runs once for every (row, label) pair and takes nearly all the time.

Rows go through in chunks. A store of bounded size keeps the second layer's activations, and the backward
pass computes again whatever did not fit. The labels of a row differ only by their noise, so many ReLU units
are off for all of them. Those add exactly nothing to the logits or the gradients, and are left out of the
products.

Activations are units x pairs, which makes picking units a copy of whole rows.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slp_lightning.models.heads.chunks import rows_per_chunk

STORE_FLOATS = 2**25  # 128 MB in float32


def perturbed_logits(
    clean: Tensor,
    noise: Tensor,
    gates: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    heads: Tensor,
) -> Tensor:
    """`heads[k] . relu(weight2 relu(clean[i] + weight1 (gates[k] * noise[i])) + bias2)` for every i and k.

    Args:
        clean: Rows x units1, the first layer's output without noise. Its dtype is used for the products.
        noise: Rows x coordinates.
        gates: Labels x coordinates.
        weight1: Units1 x coordinates, the first layer's weights on the latent vector.
        weight2: Units2 x units1.
        bias2: Units2.
        heads: Labels x units2.
    """
    with torch.autocast(clean.device.type, enabled=False):
        return _Decoder.apply(clean.T, noise.T, gates.T, weight1, weight2, bias2, heads.T)


def _first_layer(clean: Tensor, noise: Tensor, gates: Tensor, weight1: Tensor) -> tuple[Tensor, Tensor]:
    """The gated noise (coordinates x pairs) and the first layer's activations (units x pairs) of a chunk."""
    gated = noise[:, :, None] * gates[:, None, :]
    hidden = (weight1 @ gated.flatten(1)).unflatten(1, gated.shape[1:]).add_(clean[:, :, None])
    return gated.flatten(1), hidden.relu_().flatten(1)


def _live_units(activations: Tensor, out: Tensor) -> Tensor:
    """The units that are on for any pair, kept in `out`. NaN counts as on, so that divergence shows."""
    peaks = activations.amax(1)
    # A few dead units round the count up, since matrix libraries compile a kernel for each new shape.
    count = 32 * math.ceil(int(peaks.count_nonzero()) / 32)
    return out[:count].copy_(peaks.topk(min(count, len(peaks))).indices.sort().values)


class _Decoder(torch.autograd.Function):
    """`perturbed_logits`, on tensors that have rows or labels as their last axis."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        clean, noise, gates, weight1, weight2, bias2, heads = (
            x.to(inputs[0].dtype).contiguous() for x in inputs
        )
        num_rows, num_labels = clean.shape[1], heads.shape[1]
        size = rows_per_chunk(heads.numel(), clean.device)
        weight2_by_input = weight2.T.contiguous()
        logits = clean.new_empty(num_rows, num_labels)
        ctx.chunks, stored = [], []
        starts = range(0, num_rows, size)
        # Allocated up front: small tensors that outlive a chunk would split up the memory that it frees.
        units1 = clean.new_empty(len(starts), len(weight1), dtype=torch.long)
        units2 = clean.new_empty(len(starts), len(weight2), dtype=torch.long)
        store = clean.new_empty(min(STORE_FLOATS, num_rows * heads.numel()))
        for chunk, start in enumerate(starts):
            rows = slice(start, start + size)
            _, hidden1 = _first_layer(clean[:, rows], noise[:, rows], gates, weight1)
            live1 = _live_units(hidden1, units1[chunk])
            hidden2 = weight2_by_input.index_select(0, live1).T @ hidden1.index_select(0, live1)
            hidden2.add_(bias2[:, None]).relu_()
            live2 = _live_units(hidden2, units2[chunk])
            kept, needed = None, len(live2) * hidden2.shape[1]
            if needed <= len(store):
                kept, store = store[:needed].view(len(live2), hidden2.shape[1]), store[needed:]
                torch.index_select(hidden2, 0, live2, out=kept)
            ctx.chunks.append((rows, live1, live2))
            stored.append(kept)
            logits[rows] = hidden2.unflatten(1, (-1, num_labels)).mul_(heads[:, None]).sum(0)
        ctx.save_for_backward(*inputs, *stored)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        inputs, stored = saved[:7], saved[7:]
        clean, noise, gates, weight1, weight2, bias2, heads = (
            x.to(inputs[0].dtype).contiguous() for x in inputs
        )
        # The sums over chunks are kept in each input's own dtype, which is float32 under mixed precision.
        gradients = tuple(x.new_zeros(x.shape) for x in inputs)
        d_clean, d_noise, d_gates, d_weight1, d_weight2, d_bias2, d_heads = gradients

        with torch.autocast(clean.device.type, enabled=False):
            for (rows, live1, live2), hidden2 in zip(ctx.chunks, stored, strict=True):
                upstream = d_logits[rows]
                live_weight1 = weight1.index_select(0, live1)
                live_weight2 = weight2.index_select(0, live2).index_select(1, live1)
                gated, hidden1 = _first_layer(clean[live1, rows], noise[:, rows], gates, live_weight1)
                if hidden2 is None:
                    hidden2 = (live_weight2 @ hidden1).add_(bias2[live2, None]).relu_()
                hidden2 = hidden2.unflatten(1, upstream.shape)

                _add_rows(d_heads, live2, (hidden2 * upstream).sum(1))
                # After a ReLU, the sign is the ReLU's derivative.
                d_hidden2 = (
                    hidden2.sign().mul_(upstream).mul_(heads.index_select(0, live2)[:, None]).flatten(1)
                )
                _add_rows(d_bias2, live2, d_hidden2.sum(1))
                block = (live2[:, None] * weight2.shape[1] + live1).flatten()
                _add_rows(d_weight2.view(-1), block, (d_hidden2 @ hidden1.T).flatten())

                d_hidden1 = (live_weight2.T @ d_hidden2).mul_(hidden1.sign_())
                d_clean[live1, rows] = d_hidden1.unflatten(1, upstream.shape).sum(2).to(d_clean.dtype)
                _add_rows(d_weight1, live1, d_hidden1 @ gated.T)

                d_gated = (live_weight1.T @ d_hidden1).unflatten(1, upstream.shape)
                d_noise[:, rows] = (d_gated * gates[:, None]).sum(2)
                d_gates += (d_gated * noise[:, rows, None]).sum(1)
        return gradients


def _add_rows(total: Tensor, index: Tensor, values: Tensor) -> None:
    total.index_add_(0, index, values.to(total.dtype))
