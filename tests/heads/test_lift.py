import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

from slp_lightning import keep_rows
from slp_lightning.models.heads import LIFT, direct
from tests.heads.support import built, make_data


def fitted(head, features, targets):
    built(head, features, targets).fit(features.numpy(), targets.bool().numpy(), None)
    return head


def test_it_is_a_calibrated_svm_on_the_distances_to_each_sides_centres():
    features, targets = make_data(num_rows=80, num_labels=2, dtype=torch.float64)
    head = built(LIFT(), features, targets)
    torch.manual_seed(3)
    head.fit(features.numpy(), targets.bool().numpy(), None)
    torch.manual_seed(3)
    folds = StratifiedKFold(5, shuffle=True, random_state=int(torch.randint(2**31, ())))

    rows = features.numpy()
    for label, positive in enumerate(targets.bool().numpy().T):
        centres = (head.centres + head.origin)[head.owners == label].numpy()
        assert len(centres) == 2 * -(-min(positive.sum(), (~positive).sum()) // 10)
        for side, own in zip((rows[positive], rows[~positive]), np.split(centres, 2), strict=True):
            nearest = cdist(side, own).argmin(1)
            np.testing.assert_allclose(own, [side[nearest == index].mean(0) for index in range(len(own))])
        distances = cdist(rows, centres)
        reference = CalibratedClassifierCV(SVC(kernel="linear"), cv=folds, ensemble=False).fit(
            distances, positive
        )
        expected = reference.predict_proba(distances)[:, 1]
        np.testing.assert_allclose(head(features)[:, label].sigmoid(), expected, atol=5e-3)


def test_the_solver_for_large_sets_finds_nearly_the_same_model(monkeypatch):
    features, targets = make_data(num_rows=300, num_labels=2, dtype=torch.float64)

    def probabilities():
        torch.manual_seed(0)
        return fitted(LIFT(), features + 5, targets)(features + 5).sigmoid()

    exact = probabilities()
    monkeypatch.setattr(direct, "MAX_KERNEL_ROWS", 0)
    assert (probabilities() - exact).abs().mean() < 0.01


@keep_rows()
def test_constant_labels_single_positives_and_repeated_rows():
    features, _ = make_data(num_rows=20)
    features[:10] = features[0]
    targets = torch.zeros(20, 4)
    targets[:, 1], targets[19, 2], targets[:10, 3] = 1, 1, 1
    head = fitted(LIFT(ratio=0.5), features, targets)
    assert head.owners.bincount().tolist() == [0, 0, 1 + 1, 1 + 5]
    assert torch.equal(head(features)[:, [0, 1, 3]] > 0, targets[:, [0, 1, 3]].bool())


def test_a_set_with_only_constant_labels():
    features, targets = make_data()
    assert (fitted(LIFT(), features, 0 * targets)(features) < 0).all()
