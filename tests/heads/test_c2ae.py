import pytest
import torch

from slp_lightning.models.heads import C2AE
from tests.heads.support import built, gradients, literal_pair_loss, make_data, make_mask


@pytest.mark.parametrize("masked", [False, True])
def test_the_objective_is_the_literal_one_divided_by_the_rows(masked):
    features, targets = make_data(num_rows=8, num_labels=5, dtype=torch.float64)
    targets[0], targets[1] = 0, 1
    known = make_mask(targets) if masked else torch.ones_like(targets, dtype=torch.bool)
    head = built(C2AE(output_weight=0.7), features, targets)

    labels = targets * known
    if masked:
        for i, k in known.nonzero():
            labels[i, k] = (2 * targets[i, k] - 1) / (known[i] & (targets[i] == targets[i, k])).sum()
    feature_code = head.feature_encoder(features).sigmoid() - 0.5
    label_code = head.label_encoder(labels).sigmoid() - 0.5
    expected = (feature_code - label_code).norm() ** 2
    expected += sum(0.5 * (code.T @ code - torch.eye(4)).norm() ** 2 for code in (feature_code, label_code))
    expected += 0.7 * sum(map(literal_pair_loss, head.decoder(label_code).sigmoid(), targets, known))

    found = 8 * head.training_pass(features, targets, known if masked else None).penalty
    torch.testing.assert_close((found, gradients(head, found)), (expected, gradients(head, expected)))
    torch.testing.assert_close(head(features), head.decoder(feature_code))
