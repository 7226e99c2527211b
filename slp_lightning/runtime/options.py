"""The options of `predict` and `serve`. This package's command line and an export's are both made of them.

Each field is described in a single line, which is its help.
"""

import os
from dataclasses import dataclass

from slp_lightning.errors import InputError


@dataclass(kw_only=True)
class PredictOptions:
    """What `predict` writes for each row.

    Attributes:
        scores: Add every label's probability.
        top_k: Add this many of the most probable labels, whatever the thresholds.
        min_probability: One cut for all labels, in place of the thresholds.
        review_above: Add the other labels that are this probable, as `suggested`.
        explain: Add the reasons for each predicted label.
        keep_columns: Input columns to copy to the output, separated by commas.
    """

    scores: bool = False
    top_k: int | None = None
    min_probability: float | None = None
    review_above: float | None = None
    explain: bool = False
    keep_columns: list[str] | str | None = None


@dataclass(kw_only=True)
class ServeOptions:
    """Where a server listens, whom it answers, and how much it takes on.

    Attributes:
        host: The address to listen on. The default lets in this machine only.
        port: The port. 0 takes any that is free.
        api_key: Ask for this bearer token. SLP_API_KEY sets it too, and keeps it out of the process list.
        max_request_mb: Refuse larger requests.
        max_queue: Answer 503 once this many small requests wait for a worker, or this many large ones.
        workers: The number of processes, each with a copy of the model.
        allowed_hosts: Further names for the Host header, such as a proxy's, with commas between.
        show_training_ids: Let `explain` name similar training rows, if the model keeps its rows.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_request_mb: int = 10
    max_queue: int = 128
    workers: int = 1
    allowed_hosts: str = ""
    show_training_ids: bool = False

    def __post_init__(self) -> None:
        key = self.api_key = os.environ.get("SLP_API_KEY") if self.api_key is None else self.api_key
        if key is not None and not (key.strip() and key.isascii()):
            raise InputError("The API key is empty or not ASCII. Check --api_key and SLP_API_KEY.")
        for name in ("max_request_mb", "max_queue", "workers"):
            if getattr(self, name) < 1:
                raise InputError(f"--{name} is {getattr(self, name)}, but must be at least 1.")
