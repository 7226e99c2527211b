"""The `report:` block of a config."""

from dataclasses import dataclass

from slp_lightning.errors import InputError


@dataclass
class ReportOptions:
    """What a run shows of itself, in report.html and in W&B."""

    enabled: bool = True
    """Write report.html and labels.csv, and send their figures to W&B if the run logs there."""
    mistakes: int = 12
    """How many wrongly predicted and how many missed labels to show with their rows. 0 shows no row."""
    upload_rows: bool = False
    """Let W&B have those rows too: their ids, and their texts, pictures or features."""
    upload_model: bool = False
    """Let W&B have best.ckpt, as an artifact."""

    def __post_init__(self) -> None:
        if self.mistakes < 0:
            raise InputError(f"--report.mistakes is {self.mistakes}. It must be at least 0.")
