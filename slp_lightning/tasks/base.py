"""The training that all tasks share."""

import logging
import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import MetricCollection

from slp_lightning.callbacks.averaging import WeightAverage
from slp_lightning.callbacks.logging import StepLog
from slp_lightning.callbacks.slp import SLPCallback
from slp_lightning.data.formats import Rows
from slp_lightning.data.loader import Batch, Batches, with_model_labels, with_presumed_negatives
from slp_lightning.data.memory import read_loader
from slp_lightning.data.module import MultiLabelDataModule
from slp_lightning.errors import InputError
from slp_lightning.evaluation.scores import Scores
from slp_lightning.inference.model import FinishedModel
from slp_lightning.losses import SLP, MultiLabelLoss
from slp_lightning.losses.parts import TrainingLabels
from slp_lightning.models.encoders import Encoder
from slp_lightning.models.heads import DirectHead, Head, LinearHead, SparseLinearHead
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.models.network import Network
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.preprocessing.privacy import distinct_rows, shared_labels
from slp_lightning.tasks.checkpoint import (
    add_description,
    frozen_state,
    load_task,
    restore_task,
    task_settings,
    untuned_model,
)
from slp_lightning.tasks.initialization import build_network, init_biases, make_network
from slp_lightning.tasks.optimization import (
    LabelwiseAdamW,
    Schedule,
    parameter_groups,
    prefer_fused,
    scheduler_config,
)
from slp_lightning.tasks.scoring import ScoringTask
from slp_lightning.utils.class_paths import trusting
from slp_lightning.utils.devices import gather_batch, to_device
from slp_lightning.utils.limits import check_deadline

log = logging.getLogger(__name__)

# Not None: jsonargparse loses an optional dataclass when another --model option is given.
_CONSTANT = Schedule()


class MultiLabelTask(ScoringTask):
    """Trains an encoder and a head with a multi-label loss. Sizes and label counts come from the data.

    This is the base of `TextTask`, `ImageTask` and `TableTask`, and holds all of their training. Validation,
    testing and prediction are those of `ScoringTask`.

    Args:
        encoder: Turns inputs into features.
        head: Turns features into logits. By default, one linear layer.
        loss: By default, binary cross-entropy.
        optimizer: Any torch optimiser. Its rate is the head's.
        encoder_lr: The encoder's learning rate, if it differs.
        decay_biases: Apply weight decay to biases and norms too.
        schedule: Warm-up and decay of the rates.
        init_from: An earlier run's `best.ckpt` to start from. Its labels need not be the same.
        name_evidence: Add how well a text or an image matches each label's name to its logit.
        average_epochs: Validate and keep a moving average of the weights over about this many epochs.
        lr_scheduler: One of torch's schedulers, in the place of `schedule`.
        metrics: Your own torchmetrics, logged beside ours as `val/<name>` and `test/<name>`.
    """

    kind: ClassVar[Kind]
    scorer: Network

    def __init__(
        self,
        encoder: Encoder,
        head: Head | None = None,
        loss: MultiLabelLoss | None = None,
        optimizer: OptimizerCallable = torch.optim.AdamW,
        encoder_lr: float | None = None,
        decay_biases: bool = False,
        schedule: Schedule = _CONSTANT,
        init_from: str | None = None,
        name_evidence: NameEvidence | None = None,
        average_epochs: float = 0.0,
        lr_scheduler: LRSchedulerCallable | None = None,
        metrics: MetricCollection | None = None,
    ) -> None:
        if encoder.kind != self.kind:
            raise InputError(
                f"{type(self).__name__} needs a {self.kind} encoder, not {type(encoder).__name__}."
            )
        loss = loss or MultiLabelLoss()
        super().__init__(make_network(encoder, head or LinearHead(), loss, name_evidence), metrics=metrics)
        self.loss = loss
        self.make_optimizer, self.encoder_lr, self.decay_biases = optimizer, encoder_lr, decay_biases
        self.schedule, self.make_scheduler = schedule, lr_scheduler
        self.init_from, self.average_epochs = init_from, average_epochs
        self.seed = torch.initial_seed()
        self.step_log = StepLog()
        self.lost_arguments: list[str] = []
        """The arguments that the checkpoint which this task came from could not hold."""
        self._train_rows: Rows | None = None
        self._batch_losses: list[tuple[float, int]] = []
        self._unbuilt: list[Network] = []
        """The network, while a copy is scored as a baseline. In a list, so that it is no submodule."""
        self._slp_callback = SLPCallback()
        self._averaging: list[Callback] = [WeightAverage(average_epochs)] if average_epochs > 0 else []

        if isinstance(self.scorer.head, DirectHead):
            # A Trainer, and DDP, need something to optimise.
            self.idle = nn.Parameter(torch.zeros(()))
        if lr_scheduler and schedule != _CONSTANT:
            raise InputError(
                "--model.lr_scheduler and --model.schedule would both set the learning rate. Drop the first, "
                "or clear the second with --model.schedule.shape constant and no warm-up."
            )

    def forward(self, inputs: Any) -> Tensor:
        return self.scorer(inputs)

    def training_step(self, batch: Any) -> dict[str, Any]:
        """Encoder, head and loss in turn. `SLPCallback` updates SLP's statistics as the loss is called."""
        check_deadline()
        batch, head = self.as_batch(batch), self.scorer.head
        features = self.scorer.features(batch.inputs)
        result = head.training_pass(features, batch.targets, batch.mask)
        objective: Any = 0.0 if result.penalty is None else result.penalty * batch.share.weight
        if not head.replaces_loss:
            logits = self.scorer.with_name_evidence(result.logits.float(), features, batch.inputs)
            objective = objective + self._batch_loss(logits, batch)
        if isinstance(head, DirectHead):
            objective = objective + 0 * self.idle
        self.step_log.add(self, objective, result.logs)
        return {"loss": objective, "logs": result.logs}

    def _batch_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The loss of all ranks' rows together, so that it means the same on any number of devices."""
        rows = batch.counted(logits)
        callback_gathers = self.loss.training and isinstance(self.loss.perturbation, SLP)
        if self.trainer.world_size > 1 and not callback_gathers:
            rows = gather_batch(*rows)
        return self.loss(*rows)

    def configure_callbacks(self) -> list[Callback]:
        # Attached here so that it cannot be forgotten.
        return self._averaging + ([self._slp_callback] if isinstance(self.loss.perturbation, SLP) else [])

    def parameter_groups(self) -> list[dict[str, Any]]:
        """What the optimiser gets. Each group's rate is then multiplied by its `lr_factor`."""
        groups = parameter_groups(self.scorer.encoder, self.decay_biases)
        if self.encoder_lr is not None:
            groups = [{**group, "lr": self.encoder_lr} for group in groups]
        for part in (self.scorer.head, self.loss):
            groups += parameter_groups(part, self.decay_biases)
        return groups

    def configure_optimizers(self) -> Any:
        if isinstance(self.scorer.head, DirectHead):
            return torch.optim.SGD([self.idle], lr=0.0)
        optimizer = self.make_optimizer(self.parameter_groups())
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("lr_factor")
        if self.device.type == "cuda":
            prefer_fused(optimizer)
        if isinstance(head := self.scorer.head, SparseLinearHead):
            # DDP and clipping need the whole gradient, and an accelerator is quick with it.
            is_alone = isinstance(self.trainer.strategy, SingleDeviceStrategy) and self.device.type == "cpu"
            is_clipped = bool(self.trainer.gradient_clip_val)
            head.sparse_gradient = is_alone and not is_clipped and type(optimizer) is LabelwiseAdamW
        if self.make_scheduler:
            return {"optimizer": optimizer, "lr_scheduler": scheduler_config(self.make_scheduler(optimizer))}

        total_steps = self.trainer.estimated_stepping_batches
        steps_per_epoch = math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)
        scheduler = LambdaLR(
            optimizer, lambda step: self.schedule.multiplier(step, steps_per_epoch, total_steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def setup(self, stage: str) -> None:
        if stage != "fit":
            # An unbuilt task waits: a checkpoint may be about to bring its model.
            super().setup(stage)
            return
        self._prepared.clear()
        self._drop_baseline()
        self.trainer.fit_loop.setup_data()
        data = self._data_of(self.trainer.train_dataloader)
        if self.model is None:
            self.build(data)
        elif self.loss.train_labels is None or self._train_rows is not data.splits.train:
            self._learn_from(data)
        self.scorer.encoder.begin_training()
        if self.lost_arguments:
            log.warning(
                "The checkpoint could not hold the task's %s, so the default is used. load_from_checkpoint "
                "takes it as an argument.",
                " and ".join(self.lost_arguments),
            )
        self.seed = self.trainer.strategy.broadcast(self.seed)

    def _drop_baseline(self) -> None:
        if self._unbuilt:
            self.scorer, self.model, self._train_rows = self._unbuilt.pop().train(), None, None

    def _data_of(self, loader: Any) -> MultiLabelDataModule:
        """The DataModule that made the loader; for a user's own loader, one with its rows."""
        return self.datamodule_of(loader) or read_loader(loader, self.kind, self.label_names or None)

    def build(self, data: MultiLabelDataModule) -> None:
        """Create the layers and fit what depends on the training rows."""
        if data.kind != self.kind:
            raise InputError(
                f"{type(data).__name__} holds {data.kind} data, but {type(self).__name__} takes "
                f"{self.kind} data. Use a recipe for {data.kind} data."
            )
        self.seed, self.model = torch.initial_seed(), None
        build_network(self.scorer, data.splits.train, self.init_from)
        self._learn_from(data)
        init_biases(self.scorer.head, self.loss, data.splits.train)

    def _learn_from(self, data: MultiLabelDataModule) -> None:
        """Take these training rows. A task that has a model keeps its labels, and matches them by name."""
        earlier, train = self.model, data.splits.train
        if earlier:
            train = with_model_labels(train, earlier.label_names, "train")
        self.model = untuned_model(self.scorer, data, train)
        if earlier:
            self.model.inherited_rows = earlier.seen_rows
            self.model.keeps_rows |= earlier.keeps_rows
        unknown = with_presumed_negatives(train).unknown
        # A second fit on the same labels continues the loss's statistics, as it does the weights.
        if not (earlier and TrainingLabels(train.targets, unknown).same_as(self.loss.train_labels)):
            self.loss.setup(train.targets, unknown)
        self._train_rows = data.splits.train
        self._choose_learned_labels()

    def _choose_learned_labels(self) -> None:
        if isinstance(head := self.scorer.head, SparseLinearHead):
            head.learns = None
            if self._train_rows is not None and self.model and not self.model.keeps_rows:
                is_distinct = distinct_rows(self._train_rows.inputs, self.kind)
                head.learns = torch.from_numpy(shared_labels(self.train_rows.targets, is_distinct))

    @property
    def train_rows(self) -> Rows:
        """The rows of the current fit, with the model's labels."""
        return self._train_rows.with_labels(self.label_names)  # type: ignore[union-attr]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        # The ranks agree on these already, and SLP's are labels x labels: DDP need not send them each step.
        return [*(name for name, _ in self.loss.named_buffers("loss")), *frozen_state(self)]

    @torch.no_grad()
    def fit_directly(self, train: Rows) -> None:
        """Fit a head that takes no gradient steps, on all training rows at once."""
        network = self.scorer.eval()
        if any(parameter.requires_grad for parameter in network.encoder.parameters()):
            raise InputError(
                f"{type(network.head).__name__} cannot train an encoder. Set --model.encoder.frozen true."
            )
        batch = network.prepare(train.inputs, cache=True).take(np.arange(len(train)))
        features = network.features(to_device(batch, self.device)).cpu()
        mask = None if train.unknown is None else ~with_presumed_negatives(train).unknown.toarray()  # type: ignore[union-attr]
        network.head.fit(features.numpy(), train.targets.toarray(), mask)  # type: ignore[operator]

    def on_train_start(self) -> None:
        if isinstance(self.scorer.head, DirectHead):
            self.fit_directly(self.train_rows)

    def on_train_epoch_start(self) -> None:
        self.step_log = StepLog()
        self.prepare_loader(self.trainer.train_dataloader)
        if isinstance(batches := getattr(self.trainer.train_dataloader, "dataset", None), Batches):
            batches.seed = self.seed
        # Each rank needs its own dropout, and a resumed epoch must get the stream it would have had.
        entropy = np.random.SeedSequence([self.seed, self.current_epoch, self.global_rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_train_epoch_end(self) -> None:
        self.log_epoch(self.step_log.means())
        if isinstance(self.scorer.head, DirectHead):
            self.trainer.should_stop = True

    def start_scoring(self, loader: Any) -> None:
        if self.model is None:
            # Scored before any training, as a baseline. A copy is built, so a fit has nothing of these rows.
            self._unbuilt = self._unbuilt or [self.scorer]
            with torch.inference_mode(False):
                self.scorer = deepcopy(self._unbuilt[0])
                self.build(self._data_of(loader))
                self.to(self.device).eval()
        self._batch_losses.clear()
        super().start_scoring(loader)

    @property
    def _has_loss(self) -> bool:
        # A finished model does not hold the training labels, which most losses need.
        needs_labels = any(part.needs_setup for part in self.loss.children())
        return self.loss.train_labels is not None or not needs_labels

    def update_metrics(self, logits: Tensor, batch: Batch) -> None:
        super().update_metrics(logits, batch)
        if self._long_tail is not None and self._long_tail.top_k and self._has_loss:
            # The loss needs every logit, and only each row's highest are kept.
            self._batch_losses.append((float(self._batch_loss(logits, batch)), batch.share.total))

    def loss_metrics(self, scores: Scores) -> dict[str, float | None]:
        if self._batch_losses:
            losses, sizes = np.transpose(self._batch_losses)
            total = losses.sum() if self.loss.reduction == "sum" else losses @ sizes / sizes.sum()
            return {"loss": float(total)}
        if not self._has_loss:
            return {}
        arrays = (scores.logits, scores.targets, scores.mask)
        tensors = (None if array is None else torch.from_numpy(array).to(self.device) for array in arrays)
        return {"loss": float(self.loss(*tensors))}

    def as_model(self) -> FinishedModel:
        model = super().as_model()
        return replace(model, config={"model": task_settings(self)} | model.config)

    def trained_state(self) -> dict[str, Tensor]:
        """The state dict without a frozen encoder, which would only make each epoch's checkpoint slow."""
        frozen = frozen_state(self)
        return {key: value for key, value in self.state_dict().items() if key not in frozen}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        add_description(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._drop_baseline()
        earlier = self.model
        restore_task(self, checkpoint)
        if self.model is not earlier:
            self._choose_learned_labels()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust_checkpoint: bool = False,
        **kwargs: Any,
    ) -> ScoringTask:
        """The task of a run's `best.ckpt` or `last.ckpt`, or of a checkpoint that a Trainer has saved.

        An ensemble or a reranked model, which cannot be trained further, comes as a `ScoringTask`.

        Args:
            map_location: The device to put it on. By default, the CPU.
            weights_only: Accepted as Lightning has it. No pickled code is ever run.
            trust_checkpoint: Let it import classes of your own. Those that are imported already need none.
            kwargs: Constructor arguments to use instead of the stored ones.
        """
        with trusting(trust_checkpoint):
            task = load_task(cls, Path(checkpoint_path), strict is not False, kwargs)
        return task.to(map_location or "cpu")
