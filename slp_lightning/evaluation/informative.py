"""Choosing the unlabelled rows whose labels would teach a model most about its rare labels."""

import heapq

import numpy as np


def most_informative(
    probs: np.ndarray, labels: np.ndarray, label_counts: np.ndarray, count: int
) -> list[int]:
    """Up to `count` rows, each the best after those before it, so that any first part is a good batch too.

    A row is worth the mean, over its likely labels, of the doubt about the label divided by its number of
    examples. A chosen row counts as an example of its likely labels, which turns the choice to others. As it
    is a mean, a row that no label fits is worth much: it may have a label that the model lacks.

    Args:
        probs: N x K, the probabilities of each row's most probable labels.
        labels: N x K, the label of each.
        label_counts: Each label's number of training rows.

    >>> probs = np.array([[0.5, 0.0], [0.0, 0.5], [0.0, 0.5], [0.0, 1.0]])
    >>> most_informative(probs, np.tile([0, 1], (4, 1)), np.array([50, 2]), 3)
    [1, 2, 0]
    """
    doubts = probs * (1 - probs) / probs.sum(axis=1, keepdims=True).clip(min=1e-9)
    examples = np.maximum(label_counts, 1).astype(float)
    queue = list(zip((-(doubts / examples[labels]).sum(axis=1)).tolist(), range(len(probs)), strict=True))
    heapq.heapify(queue)
    chosen: list[int] = []
    while queue and len(chosen) < count:
        # A row's worth only falls, so it needs bringing up to date only when it comes first.
        known, row = heapq.heappop(queue)
        now = -float((doubts[row] / examples[labels[row]]).sum())
        if queue and now > max(known, queue[0][0]):
            heapq.heappush(queue, (now, row))
        else:
            chosen.append(row)
            examples[labels[row]] += probs[row]
    return chosen
