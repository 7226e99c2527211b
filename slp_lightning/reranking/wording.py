"""What is said of some labels, in the form in which rows are viewed."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from slp_lightning.reranking.matrices import Matrix, dense, with_values
from slp_lightning.reranking.views import Views


class Wording(NamedTuple):
    """The labels' names, synonyms and descriptions.

    Attributes:
        names: A row for each name, followed by one for each of that label's synonyms.
        starts: The row of each label's own name; None if no label has a synonym.
        wholes: A row for each label, with all that is said of it; None if no label has a description.
    """

    names: Views
    starts: np.ndarray | None
    wholes: Views | None


def best_name(scores: Matrix, starts: np.ndarray | None) -> Matrix:
    """From rows x names to rows x labels: the best score of a label's name and its synonyms.

    >>> best_name(np.array([[1, 5, 2]]), np.array([0, 2]))
    array([[5, 2]])
    """
    return scores if starts is None else np.maximum.reduceat(dense(scores), starts, axis=1)


def present(terms: sparse.csr_array) -> sparse.csr_array:
    """Ones at the terms that each row has."""
    return with_values(terms, np.ones_like(terms.data))
