"""DELA as it is defined: every (row, label) pair goes through the whole decoder."""

import torch


def decode(head, features, latent):
    """Logits from a rows x labels x coordinates `latent`."""
    inputs = torch.cat([features[:, None].expand(-1, latent.shape[1], -1), latent], dim=2)
    hidden = head.decoder2(head.decoder1(inputs).relu()).relu()
    return (hidden * head.output.weight).sum(2) + head.output.bias


def direct_prediction(head, features):
    mean = head.encoder.centre(features)
    return decode(head, features, mean[:, None].expand(-1, head.output.out_features, -1))


def direct_training_pass(head, features):
    """The logits and the penalty. Random numbers are drawn in the same order as in the head."""
    mean, log_variance = head.encoder(features)
    log_odds = head.gates.mixer(head.gates.table)
    eps = torch.finfo(log_odds.dtype).eps
    uniform = torch.rand_like(log_odds).clamp(eps, 1 - eps)
    relaxed = torch.sigmoid((log_odds + uniform.log() - (1 - uniform).log()) / (2 / 3))
    gates = torch.where(relaxed > 0.5, 1.0, 0.5) + relaxed - relaxed.detach()
    noise = (log_variance / 2).exp() * torch.randn_like(mean)
    mean, log_variance = mean[:, None], log_variance[:, None]
    logits = decode(head, features, mean + gates * noise[:, None])
    kl = mean**2 + gates**2 * log_variance.exp() - log_variance - 2 * (gates + 1e-6).log() - 1
    return logits, head.beta * 0.5 * kl.sum(2).mean()
