"""Small data, and literal formulas that more than one head is checked against."""

import numpy as np
import torch
from scipy import sparse
from torch.distributions import Normal, kl_divergence


def make_data(num_rows=24, num_features=6, num_labels=4, dtype=torch.float32):
    """Features from 0 to 1, and labels that are a noisy linear function of them."""
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(num_rows, num_features, generator=generator)
    scores = (features - 0.5) @ torch.randn(num_features, num_labels, generator=generator)
    targets = scores + 0.2 * torch.randn(scores.shape, generator=generator) > 0.1
    return features.to(dtype), targets.to(dtype)


def make_mask(targets):
    return torch.rand(targets.shape, generator=torch.Generator().manual_seed(1)) > 0.3


def built(head, features, targets):
    torch.manual_seed(0)
    head.build(features.shape[1], targets.shape[1])
    head.to(features.dtype).setup(sparse.csr_array(np.asarray(targets, dtype=bool)))
    return head


def gradients(head, value):
    return torch.autograd.grad(value, list(head.parameters()))


def literal_pair_loss(probs, targets, known):
    labels = [k for k in range(len(probs)) if known[k]]
    pairs = [(-5 * (probs[p] - probs[q])).exp() for p in labels for q in labels if targets[p] > targets[q]]
    return sum(pairs) / len(pairs) if pairs else 0.0


def literal_kl(first, second):
    first, second = (Normal(mean, log_variance.exp().sqrt()) for mean, log_variance in (first, second))
    return kl_divergence(first, second).sum(1).mean()
