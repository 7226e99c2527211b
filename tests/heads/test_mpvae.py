import pytest
import torch
from torch.special import ndtr

from slp_lightning.models.heads import MPVAE
from tests.heads.support import built, literal_kl, literal_pair_loss, make_data, make_mask


def test_the_objective_is_the_literal_one():
    features, targets = make_data(num_rows=5, dtype=torch.float64)
    known = make_mask(targets)
    head = built(MPVAE(latent_size=3, draws=6, dropout=0.0), features, targets)
    torch.manual_seed(1)
    found = head.training_pass(features, targets, known).penalty

    torch.manual_seed(1)
    latent_noise, probit_noise = (
        torch.randn(5, 3, dtype=torch.float64),
        torch.randn(5, 6, 4, dtype=torch.float64),
    )
    feature_code = head.feature_encoder(features)
    label_code = head.label_encoder(torch.cat([features, targets * known], dim=1))
    expected = 1.1 * literal_kl(label_code, feature_code)
    expected += 0.5e-5 * sum(
        x.square().sum() for name, x in head.named_parameters() if name.endswith("weight")
    )
    for (mean, log_variance), output in (feature_code, head.feature_output), (label_code, head.label_output):
        latent = mean + (log_variance / 2).exp() * latent_noise
        for i, row in enumerate(output(head.decoder(torch.cat([features, latent], dim=1)))):
            draws = [(1 - 1e-6) * ndtr(row + head.covariance_factor @ xi) + 0.5e-6 for xi in probit_noise[i]]
            likelihood = sum(torch.where(targets[i] == 1, p, 1 - p)[known[i]].prod() for p in draws) / 6
            ranking = sum(literal_pair_loss(p, targets[i], known[i]) for p in draws) / 6 / 5
            expected += (0.5 * -likelihood.log() + 10 * ranking) / 5
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)


@torch.no_grad()
def test_prediction_is_the_mean_of_many_draws():
    features, targets = make_data(num_rows=2)
    head = built(MPVAE(), features, targets).eval()
    head.feature_output.bias.copy_(torch.tensor([-3.0, -1.0, 0.5, 2.0]))
    outputs = head.feature_output(
        head.decoder(torch.cat([features, head.feature_encoder(features).mean], dim=1))
    )
    draws = ndtr(outputs + torch.randn(50_000, 1, 4) @ head.covariance_factor.T)
    torch.testing.assert_close(head(features).sigmoid(), draws.mean(0), atol=0.005, rtol=0)


@torch.no_grad()
def test_certain_labels_keep_their_order():
    features, targets = make_data(num_rows=1)
    head = built(MPVAE(), features, targets).eval()
    head.covariance_factor.zero_()
    head.feature_output.bias.copy_(torch.tensor([-60.0, -50.0, 50.0, 60.0]))
    assert (head(features).diff() > 0).all()
