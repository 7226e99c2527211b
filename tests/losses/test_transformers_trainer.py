"""`SLPTrainer` against a loop written by hand."""

import pytest
import torch
from torch.testing import assert_close
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from slp_lightning import SLPTrainer
from slp_lightning.errors import InputError
from slp_lightning.losses import LC, SLP
from tests.losses.samples import long_tailed, set_up, step

TARGETS = long_tailed(32).float()
TOKENS = torch.randint(20, (32, 4), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, TARGETS, strict=True)]


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    return BertForSequenceClassification(BertConfig(vocab_size=20, num_labels=6, **sizes, **steady))


def slp_loss():
    return set_up(perturbation=SLP(), train_targets=TARGETS)


def trainer_in(folder, loss, **options):
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return SLPTrainer(bert(), args, loss=loss, train_dataset=ROWS, eval_dataset=ROWS[:8])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer = trainer_in(tmp_path_factory.mktemp("trainer"), slp_loss())
    trainer.train()
    return trainer


def test_it_equals_a_loop_that_never_evaluates(trained):
    model, loss = bert(), slp_loss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for window in (torch.arange(64) % 32).split(16):
        optimizer.zero_grad()
        for rows in window.split(8):
            (step(loss, model(TOKENS[rows]).logits, TARGETS[rows]) / 2).backward()
        optimizer.step()
    assert loss.perturbation.shifts.any()
    assert_close(trained.model.state_dict(), model.state_dict())
    assert_close(trained.loss.state_dict(), loss.state_dict())
    assert_close(torch.tensor(trained.predict(ROWS).predictions), model(TOKENS).logits.detach())


def test_a_resume_brings_the_statistics_back(trained, tmp_path):
    resumed = trainer_in(tmp_path, slp_loss())
    resumed.train(f"{trained.args.output_dir}/checkpoint-2")
    assert_close(resumed.model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)
    assert_close(resumed.loss.state_dict(), trained.loss.state_dict(), rtol=0, atol=0)


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(InputError, match="would ignore"):
        trainer_in(tmp_path, slp_loss(), label_smoothing_factor=0.1)
    with pytest.raises(InputError, match="own parameters"):
        trainer_in(tmp_path, set_up(perturbation=LC()))
    with pytest.raises(InputError, match="SLPTrainer did not save it"):
        trainer_in(tmp_path, slp_loss()).train(str(tmp_path))


def test_the_saved_model_says_that_its_labels_do_not_compete(trained):
    config = BertConfig.from_pretrained(f"{trained.args.output_dir}/checkpoint-2")
    assert config.problem_type == "multi_label_classification"


def test_a_model_need_not_take_the_labels(tmp_path):
    rows = [{"input": 2 * labels - 1, "labels": labels} for labels in TARGETS]
    args = TrainingArguments(tmp_path, learning_rate=0.1, use_cpu=True, report_to="none", disable_tqdm=True)
    trainer = SLPTrainer(torch.nn.Linear(6, 6), args, loss=slp_loss(), train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
