import pytest
import torch

from slp_lightning.models.heads import MLGCN, LinearHead, MLPHead, NeckHead
from tests.heads.support import built, make_data


@pytest.mark.parametrize("cls", [LinearHead, MLPHead, MLGCN])
def test_biases_start_at_the_smoothed_label_rates(cls):
    targets = torch.tensor([[1, 0, 1], [0, 0, 1], [0, 0, 1], [0, 0, 1]])
    head = built(cls(prior_bias=True), torch.zeros(4, 2), targets)
    bias = getattr(head, "output", head).bias
    torch.testing.assert_close(bias.sigmoid(), torch.tensor([0.3, 0.1, 0.9]))


def test_the_neck_has_no_activation():
    features, targets = make_data()
    head = built(NeckHead(), features, targets).eval()
    torch.testing.assert_close(head(features) + head(-features), 2 * head(0 * features))


def test_a_single_row_leaves_the_necks_statistics_alone():
    features, targets = make_data()
    head = built(NeckHead(), features, targets)
    head(features[:1])
    assert not head.norm.running_mean.any()
    head(features)
    assert head.norm.running_mean.all()
