"""The rows of two files as one."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.rows import Rows
from slp_lightning.inputs import FeatureTable, Inputs
from slp_lightning.models.encoders.feature_columns import match_columns


def joined(first: Rows, second: Rows, name: str) -> Rows:
    """Both have the same labels. Where their ids clash, the second's start with its `name`."""
    unknown = sparse.vstack(
        [
            sparse.csr_array(rows.targets.shape, dtype=bool) if rows.unknown is None else rows.unknown
            for rows in (first, second)
        ],
        format="csr",
    )
    own_ids = [f"{name}:{id_}" for id_ in second.ids]
    return replace(
        first,
        inputs=_joined_inputs(first.inputs, second.inputs),
        # Two files may both number their rows from 1.
        ids=[*first.ids, *(second.ids if set(first.ids).isdisjoint(second.ids) else own_ids)],
        targets=sparse.vstack([first.targets, second.targets], format="csr"),
        unknown=unknown if unknown.nnz else None,
        groups=first.groups and [*first.groups, *(second.groups or own_ids)],
        unseen=[tags for rows in (first, second) for tags in rows.unseen or [()] * len(rows)],
    )


def _joined_inputs(first: Inputs, second: Inputs) -> Inputs:
    if not isinstance(first, FeatureTable):
        return [*first, *second]  # type: ignore[misc]
    values = match_columns(second, first.names, first.categories)
    if sparse.issparse(first.values) or sparse.issparse(values):
        blocks = [sparse.csr_array(block) for block in (first.values, values)]
        return replace(first, values=sparse.vstack(blocks, format="csr"))
    return replace(first, values=np.vstack([first.values, values]))
