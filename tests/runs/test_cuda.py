"""These need a GPU, and skip without one."""

import numpy as np
import pytest
import torch

from tests.runs.support import logits_of, run, state_of, write_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ON_GPU = ["--trainer.accelerator", "gpu", "--trainer.devices", 1]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("kind", ["text", "image", "table"])
def test_slp_trains_on_a_gpu_and_the_model_scores_alike_on_a_cpu(tmp_path, kind, precision):
    run(
        "fit",
        "-c",
        write_recipe(tmp_path, kind),
        *ON_GPU,
        "--trainer.precision",
        precision,
        "--run_dir",
        "gpu",
    )
    statistics = [value for key, value in state_of("gpu/last.ckpt").items() if key.startswith("loss.")]
    assert statistics and all(value.dtype not in (torch.float16, torch.bfloat16) for value in statistics)
    run("fit", "--ckpt_path", "gpu/last.ckpt", "--trainer.max_epochs", 3)
    run("test", "--ckpt_path", "gpu/best.ckpt", "--trainer.accelerator", "cpu", "--run_dir", "cpu")
    np.testing.assert_allclose(logits_of(tmp_path / "gpu"), logits_of(tmp_path / "cpu"), atol=2e-2)


@pytest.mark.parametrize("solver", ["pgd", "fixed", "bound"])
def test_slp_gives_the_cpus_weights_on_a_gpu(tmp_path, solver):
    recipe = write_recipe(tmp_path, "table", model__loss__perturbation__solver=solver)
    run("fit", "-c", recipe, "--run_dir", "cpu")
    run("fit", "-c", recipe, *ON_GPU, "--trainer.precision", "32-true", "--run_dir", "gpu")
    np.testing.assert_allclose(logits_of(tmp_path / "gpu"), logits_of(tmp_path / "cpu"), atol=1e-2)


def test_batch_norm_is_synchronised_without_changing_the_model():
    import timm

    from slp_lightning.callbacks.batch_norm import SyncBatchNormOnGPUs

    model, pixels = timm.create_model("test_efficientnet").cuda().eval(), torch.rand(2, 3, 32, 32).cuda()
    expected = model(pixels)
    converted = SyncBatchNormOnGPUs().apply(model)
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in converted.modules())
    torch.testing.assert_close(converted(pixels), expected)
