"""Cross-validation with a shared hold-out, the protocol of DELA (Hang and Zhang 2022)."""

import numpy as np

from slp_lightning.errors import InputError

HOLD_OUT_PARTS = 10


def cross_validation(
    num_rows: int, fold: int, folds: int = 10, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions of one fold's training, validation and test rows.

    A tenth of the rows validates every fold, and is never trained or tested on. The rest is cut into `folds`
    unstratified parts, of which part `fold`, counted from 0, is the test split.

    >>> [len(part) for part in cross_validation(5000, fold=0)]
    [4050, 500, 450]
    """
    from sklearn.model_selection import KFold

    if folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {folds}.")
    if not 0 <= fold < folds:
        raise InputError(f"There is no fold {fold}: the {folds} folds are numbered from 0 to {folds - 1}.")
    if num_rows < HOLD_OUT_PARTS or num_rows * (HOLD_OUT_PARTS - 1) // HOLD_OUT_PARTS < folds:
        raise InputError(
            f"{num_rows} rows are too few to hold out a tenth and cut the rest into {folds} folds."
        )
    rest, val = next(KFold(HOLD_OUT_PARTS, shuffle=True, random_state=seed).split(np.arange(num_rows)))
    train, test = list(KFold(folds, shuffle=True, random_state=seed).split(rest))[fold]
    return rest[train], val, rest[test]
