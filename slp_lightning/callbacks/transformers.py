"""SLP, or any other of our losses, in the `Trainer` of transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from slp_lightning.callbacks.slp import attach_slp_hooks
from slp_lightning.errors import InputError
from slp_lightning.losses import MultiLabelLoss

__all__ = ["SLPTrainer"]

_LOSS_FILE = "multi_label_loss.safetensors"


class SLPTrainer(Trainer):
    """A `transformers.Trainer` that applies `loss` to the model's logits and the batch's `labels`.

    SLP's statistics are updated by training steps only. They are saved beside the weights, and come back on
    a resume. The model keeps its class, so `from_pretrained` and `pipeline` open it as usual.

    Args:
        loss: A loss that has been set up with the training labels.
        args: The arguments of `Trainer`, and likewise `kwargs`.
    """

    def __init__(self, *args: Any, loss: MultiLabelLoss, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise InputError(
                "SLPTrainer would ignore compute_loss_func and label_smoothing_factor: leave them out. "
                "To smooth the labels, do it in the data set."
            )
        if list(loss.parameters()):
            raise InputError("SLPTrainer cannot train a loss's own parameters, such as LC's: choose another.")
        self.loss = loss.to(self.args.device)
        # The Trainer would drop the labels for a model that does not take them itself.
        self.label_names: list[str] = self.label_names or ["labels"]
        # The loss is that of one batch, so the Trainer has to average it over an accumulation.
        self.model_accepts_loss_kwargs = False

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            if not (file := Path(folder, _LOSS_FILE)).exists():
                raise InputError(
                    f"{folder} has no {_LOSS_FILE}, so SLPTrainer did not save it. To start from its "
                    "weights, open it with from_pretrained."
                )
            self.loss.load_state_dict(load_file(file))
        elif self.model_init and (labels := self.loss.train_labels):
            self.loss.setup(labels.positives, labels.unknown)  # A new model needs new statistics.
        hooks = attach_slp_hooks(self.loss)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if "labels" not in inputs:
            raise InputError(
                f"The batch has only {list(inputs)}: add `labels`, with a 0 or 1 for each label."
            )
        if hasattr(config := getattr(self.model, "config", None), "problem_type"):
            # The model would find this out from the labels. Without it, a pipeline applies softmax.
            config.problem_type = "multi_label_classification"  # type: ignore[union-attr]
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        if not isinstance(outputs, Mapping):
            outputs = {"logits": outputs[0] if isinstance(outputs, tuple) else outputs}
        loss = self.loss.train(model.training)(outputs["logits"], inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_file(self.loss.state_dict(), Path(output_dir or self.args.output_dir, _LOSS_FILE))
