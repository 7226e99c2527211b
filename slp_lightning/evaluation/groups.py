"""Head, medium and tail labels."""

import numpy as np

__all__ = ["frequency_groups"]


def frequency_groups(
    label_counts: np.ndarray, head_min_rows: int = 100, medium_min_rows: int = 20
) -> dict[str, list[int]]:
    """The positions of the labels in each group, by their number of training rows.

    >>> frequency_groups(np.array([19, 100, 20, 99]))
    {'head': [1], 'medium': [2, 3], 'tail': [0]}
    """
    head, tail = label_counts >= head_min_rows, label_counts < medium_min_rows
    members = {"head": head, "medium": ~head & ~tail, "tail": tail & ~head}
    return {group: np.flatnonzero(member).tolist() for group, member in members.items()}
