"""Seeded inputs, and short cuts that the tests of the losses share."""

import torch

from slp_lightning.losses import SLP, MultiLabelLoss


def long_tailed(rows, num_labels=6, seed=0):
    """Targets whose label frequencies fall as 1 / rank, so that some rows have no label."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(rows, num_labels, generator=generator) < 0.6 / torch.arange(1, num_labels + 1)).long()


def batch(rows=10, num_labels=6, seed=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 + seed)
    targets = long_tailed(rows, num_labels, seed)
    logits = 2 * torch.randn(rows, num_labels, generator=generator, dtype=torch.float64) + 2 * targets - 1
    return logits.to(dtype).requires_grad_(), targets


def some_known(shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2000 + seed)) > 0.2


def set_up(*parts, train_targets=None, **named):
    loss = MultiLabelLoss(*parts, **named)
    loss.setup(long_tailed(60) if train_targets is None else train_targets)
    return loss


def step(loss, logits, targets, mask=None):
    """One training call, with the update that SLP needs."""
    if isinstance(loss.perturbation, SLP):
        loss.perturbation.update(logits, targets, mask)
    return loss(logits, targets, mask)


def value_and_gradient(loss, logits, targets, mask=None):
    logits = logits.detach().requires_grad_()
    value = step(loss, logits, targets, mask)
    value.backward()
    return value.detach(), logits.grad
