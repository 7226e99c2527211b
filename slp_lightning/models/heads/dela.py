"""DELA: label-specific features by dual perturbation (Hang and Zhang, ICML 2022). See docs/dela.md.

The encoder is features -> 256 -> 512 -> 256, and the decoder [features ; latent] -> 256 -> 512. The gates'
log-odds are a shared affine map of a learnt labels x coordinates table.

In training the decoder runs once for every (row, label) pair, and takes nearly all the time. So rows go
through in chunks. A store of bounded size keeps the second layer's activations, and the backward pass
computes again whatever did not fit. The labels of a row differ only by their noise, so many ReLU units are
off for all of them. Those add exactly nothing to the logits or the gradients, and are left out of the
products. As relu(z) = z + relu(-z), a second-layer unit that is usually on becomes one that is usually off,
plus a linear term. All those terms add up to one read-out of the first layer for each label.

Activations are units x pairs, which makes picking units a copy of whole rows.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from slp_lightning.models.heads.base import Head, TrainingPass
from slp_lightning.models.heads.layers import (
    Gaussian,
    GaussianEncoder,
    full_precision,
    he_linear,
    relu_stack,
    rows_per_chunk,
)
from slp_lightning.utils.settings import bounded

STORE_FLOATS = 2**25  # 128 MB in float32
# The live units are rounded up to a multiple of this, which suits the kernels of matrix products.
_UNIT_MULTIPLE = 16


class ConcreteGates(nn.Module):
    """For each label and coordinate, a random gate that is 1 (non-informative: full noise) or `floor`."""

    def __init__(
        self, num_labels: int, latent_size: int, temperature: float, floor: float, lr_factor: float
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.floor = floor
        self.lr_factor = lr_factor
        self.table = nn.Parameter(torch.empty(num_labels, latent_size).uniform_(-10, 10))
        self.mixer = nn.Linear(latent_size, latent_size)
        nn.init.constant_(self.mixer.bias, 2.0)

    def log_odds(self) -> Tensor:
        """Labels x coordinates: the log-odds that a gate is 1."""
        return full_precision(self.mixer(self.table))

    def forward(self) -> Tensor:
        """One draw of all gates. The values are hard, and the gradient is that of the relaxed draw."""
        log_odds = self.log_odds()
        logistic_noise = torch.rand_like(log_odds).logit(eps=torch.finfo(log_odds.dtype).eps)
        relaxed = torch.sigmoid((log_odds + logistic_noise) / self.temperature)
        hard = torch.ones_like(relaxed).where(relaxed > 0.5, self.floor)
        return hard + (relaxed - relaxed.detach())


@dataclass(eq=False, repr=False)
class DELA(Head):
    """Learns which latent coordinates say nothing about each label, and drowns them in noise while training.

    Prediction uses no noise, and is an ordinary MLP. The method's objective needs a loss with
    `reduction: sum_labels`; a mean over the labels makes `beta` too strong by their number.

    Args:
        beta: The weight of the KL term, which keeps the noise from shrinking to nothing.
        latent_size: The number of latent coordinates.
        dropout: The share of each of the encoder's hidden layers to drop in training.
        gate_lr_factor: The gates train at this multiple of the learning rate.
        temperature: The temperature of the gates' concrete relaxation.
        gate_floor: The share of the noise that an informative coordinate still gets.
    """

    label_axes: ClassVar[dict[str, int]] = {"gates.table": 0, "output.weight": 0, "output.bias": 0}

    beta: float = bounded(1.0, at_least=0)
    latent_size: int = bounded(50, at_least=1)
    dropout: float = bounded(0.0, at_least=0, below=1)
    gate_lr_factor: float = bounded(1.0, at_least=0)
    temperature: float = bounded(2 / 3, above=0)
    gate_floor: float = bounded(0.5, above=0, below=1)

    def build(self, in_features: int, num_labels: int) -> None:
        trunk = relu_stack([in_features, 256, 512, 256], self.dropout)
        self.encoder = GaussianEncoder(trunk, self.latent_size)
        self.gates = ConcreteGates(
            num_labels, self.latent_size, self.temperature, self.gate_floor, self.gate_lr_factor
        )
        self.decoder1 = he_linear(in_features + self.latent_size, 256)
        self.decoder2 = he_linear(256, 512)
        self.output = nn.Linear(512, num_labels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self._first_layer(features, self.encoder.centre(features)).relu_()
        return self.output(self.decoder2(hidden).relu_())

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        latent = self.encoder(features)
        gates = self.gates()
        noise = latent.scale * torch.randn_like(latent.mean)
        logits = self._perturbed_logits(self._first_layer(features, latent.mean), noise, gates)
        kl = gated_kl(latent, gates)
        logs = {
            "dela/noise_scale": latent.scale.detach().mean(),
            "dela/gate_probability": self.non_informative_scores().mean(),
            "dela/kl": kl.detach(),
        }
        return TrainingPass(logits, self.beta * kl, logs)

    @torch.no_grad()
    def non_informative_scores(self) -> Tensor:
        """Labels x latent coordinates: the probability that the label treats the coordinate as noise."""
        return self.gates.log_odds().sigmoid()

    def _first_layer(self, features: Tensor, mean: Tensor) -> Tensor:
        return self.decoder1(torch.cat([features, mean.to(features.dtype)], dim=1))

    def _perturbed_logits(self, clean: Tensor, noise: Tensor, gates: Tensor) -> Tensor:
        """For every row i and label k, the logit of a latent vector that `gates[k] * noise[i]` has moved.

        Args:
            clean: Rows x units, the first layer's output without noise. Its dtype is used for the products.
            noise: Rows x coordinates.
            gates: Labels x coordinates.
        """
        weight1 = self.decoder1.weight[:, -self.latent_size :]
        weight2, bias2, heads = self.decoder2.weight, self.decoder2.bias, self.output.weight
        with torch.autocast(clean.device.type, enabled=False):
            with torch.no_grad():
                # A poor guess at the units that are usually on costs only time.
                typical = (clean + (noise * gates[0]).to(weight1.dtype) @ weight1.T).relu_().mean(0)
                usually_on = (self.decoder2(typical) > 0).to(weight2.dtype)
            signs, linear_heads = 1 - 2 * usually_on, heads * usually_on
            first = (clean.T, noise.T, gates.T, weight1, (linear_heads @ weight2).T)
            second = (signs[:, None] * weight2, signs * bias2, heads.T)
            return _Decoder.apply(*first, *second) + (linear_heads @ bias2).to(clean.dtype) + self.output.bias


def gated_kl(latent: Gaussian, gates: Tensor) -> Tensor:
    """KL(N(mean_i, gates_k^2 variance_i) || N(0, I)), averaged over rows i and labels k, factorised."""
    of_rows = (latent.mean.square() - latent.log_variance - 1).mean(0)
    of_both = latent.log_variance.exp().mean(0) * gates.square().mean(0)
    of_labels = -2 * (gates + 1e-6).log().mean(0)
    return 0.5 * (of_rows + of_both + of_labels).sum()


def _first_layer(clean: Tensor, noise: Tensor, gates: Tensor, weight1: Tensor) -> tuple[Tensor, Tensor]:
    """The gated noise (coordinates x pairs) and the first layer's activations (units x pairs) of a chunk."""
    gated = noise[:, :, None] * gates[:, None, :]
    hidden = (weight1 @ gated.flatten(1)).unflatten(1, gated.shape[1:]).add_(clean[:, :, None])
    return gated.flatten(1), hidden.relu_().flatten(1)


def _live_units(activations: Tensor, out: Tensor) -> Tensor:
    """The units that are on for any pair, kept in `out`. NaN counts as on, so that divergence shows."""
    peaks = activations.amax(1)
    count = _UNIT_MULTIPLE * math.ceil(int(peaks.count_nonzero()) / _UNIT_MULTIPLE)
    return out[:count].copy_(peaks.topk(min(count, len(peaks)), sorted=False).indices)


def _read_out_(activations: Tensor, heads: Tensor) -> Tensor:
    """Rows x labels, from units x pairs and units x labels. The activations are overwritten."""
    return activations.unflatten(1, (-1, heads.shape[1])).mul_(heads[:, None]).sum(0)


class _Decoder(torch.autograd.Function):
    """The sum of a read-out of each layer, on tensors that have rows or labels as their last axis."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        clean, noise, gates, weight1, heads1, weight2, bias2, heads2 = (
            x.to(inputs[0].dtype).contiguous() for x in inputs
        )
        num_rows, num_labels = clean.shape[1], heads2.shape[1]
        size = rows_per_chunk(heads2.numel(), clean.device)
        weight2_by_input = weight2.T.contiguous()
        logits = clean.new_empty(num_rows, num_labels)
        ctx.chunks, stored = [], []
        starts = range(0, num_rows, size)
        # Allocated up front: small tensors that outlive a chunk would split up the memory that it frees.
        units1 = clean.new_empty(len(starts), len(weight1), dtype=torch.long)
        units2 = clean.new_empty(len(starts), len(weight2), dtype=torch.long)
        store = clean.new_empty(min(STORE_FLOATS, num_rows * heads2.numel()))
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
            logits[rows] = _read_out_(hidden1, heads1) + _read_out_(hidden2, heads2)
        ctx.save_for_backward(*inputs, *stored)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        inputs, stored = saved[:8], saved[8:]
        clean, noise, gates, weight1, heads1, weight2, bias2, heads2 = (
            x.to(inputs[0].dtype).contiguous() for x in inputs
        )
        # The sums over chunks are kept in each input's own dtype, which is float32 under mixed precision.
        gradients = tuple(x.new_zeros(x.shape) for x in inputs)
        d_clean, d_noise, d_gates, d_weight1, d_heads1, d_weight2, d_bias2, d_heads2 = gradients

        with torch.autocast(clean.device.type, enabled=False):
            for (rows, live1, live2), hidden2 in zip(ctx.chunks, stored, strict=True):
                upstream = d_logits[rows]
                live_weight1 = weight1.index_select(0, live1)
                live_weight2 = weight2.index_select(0, live2).index_select(1, live1)
                live_clean = clean[:, rows].index_select(0, live1)
                gated, hidden1 = _first_layer(live_clean, noise[:, rows], gates, live_weight1)
                if hidden2 is None:
                    hidden2 = (live_weight2 @ hidden1).add_(bias2[live2, None]).relu_()

                by_pair = upstream.shape
                _add_rows(d_heads2, live2, _sum_rows(hidden2.unflatten(1, by_pair) * upstream))
                d_hidden2 = (heads2.index_select(0, live2)[:, None] * upstream).flatten(1)
                _through_relu_(d_hidden2, hidden2)
                _add_rows(d_bias2, live2, d_hidden2.sum(1))
                _add_block(d_weight2, live2, live1, d_hidden2 @ hidden1.T)

                _add_rows(d_heads1, live1, _sum_rows(hidden1.unflatten(1, by_pair) * upstream))
                d_hidden1 = live_weight2.T @ d_hidden2
                d_hidden1.unflatten(1, by_pair).addcmul_(heads1.index_select(0, live1)[:, None], upstream)
                _through_relu_(d_hidden1, hidden1)
                _add_rows(d_clean[:, rows], live1, d_hidden1.unflatten(1, by_pair).sum(2))
                _add_rows(d_weight1, live1, d_hidden1 @ gated.T)

                d_gated = (live_weight1.T @ d_hidden1).unflatten(1, by_pair)
                d_noise[:, rows] = (d_gated * gates[:, None]).sum(2)
                d_gates += _sum_rows(d_gated.mul_(noise[:, rows, None]))
        return gradients


def _through_relu_(gradient: Tensor, activations: Tensor) -> None:
    """Zero the gradient where the ReLU was off, in one pass."""
    torch.ops.aten.threshold_backward.grad_input(gradient, activations, 0, grad_input=gradient)


def _sum_rows(values: Tensor) -> Tensor:
    """Sum units x rows x labels over the rows. With many labels a chunk is one row, which needs no copy."""
    return values[:, 0] if values.shape[1] == 1 else values.sum(1)


def _add_block(total: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    index = rows[:, None] * total.shape[1] + columns
    total.view(-1).scatter_add_(0, index.flatten(), values.flatten().to(total.dtype))


def _add_rows(total: Tensor, index: Tensor, values: Tensor) -> None:
    total.index_add_(0, index, values.to(total.dtype))
