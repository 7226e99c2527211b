"""Checks on the heads' constructor arguments."""

from slp_lightning.errors import InputError


def require_positive(**settings: float) -> None:
    """Refuse any of the named settings that is not above 0."""
    for name, value in settings.items():
        if not value > 0:
            raise InputError(f"The head's {name} must be above 0, but is {value}.")


def require_non_negative(**settings: float) -> None:
    """Refuse any of the named settings that is below 0."""
    for name, value in settings.items():
        if not value >= 0:
            raise InputError(f"The head's {name} must be 0 or more, but is {value}.")


def require_dropout(dropout: float) -> None:
    """Refuse a dropout that is not a probability, or that would drop everything."""
    if not 0 <= dropout < 1:
        raise InputError(f"The head's dropout must be at least 0 and below 1, but is {dropout}.")
