"""Subclass-wise logit perturbation.

The method speaks of C x C cells: (c, c) holds the rows that have label c, and (c, j) those that have j and
lack c. In here they are kept as a *table* with one column for each task c, and one line for each *group* of
rows, so that a batch touches only a few contiguous lines:

    lines 0 .. C-1   the negatives that have label j; the entry in column j is dead
    line  C          the negatives that have no label; all dead, so they are never shifted
    line  C + 1      the positives, which are the method's diagonal

`cells` sorts a batch into the table, `coefficients` keeps the characteristics and cof, and `solver` finds the
shifts. `perturbation` joins them.
"""

from slp_lightning.losses.slp.perturbation import SLP

__all__ = ["SLP"]
