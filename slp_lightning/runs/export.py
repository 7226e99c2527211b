"""A finished model as a folder that works alone, and as one ONNX graph where it can be one."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from slp_lightning import __version__
from slp_lightning.errors import InputError
from slp_lightning.explaining.of_checkpoint import reads_names
from slp_lightning.finished import FinishedModel
from slp_lightning.models.scorers import Ensemble, Network
from slp_lightning.overwrites import guarding, require_absent
from slp_lightning.runs.export_graphs import write_graph
from slp_lightning.runs.export_package import (
    PACKAGE,
    REQUIREMENTS,
    write_package,
    write_requirements,
    write_samples,
)
from slp_lightning.runs.export_scorers import Converter, has_own_preprocessing, is_sparse_linear
from slp_lightning.runs.folder import RunResult, write_json
from slp_lightning.runtime.model import Contents
from slp_lightning.runtime.samples import SAMPLES, disagreements
from slp_lightning.runtime.stored import DESCRIPTION, save

_GRAPH, _GRAPH_DESCRIPTION = "model.onnx", "model.json"


@guarding()
def export(ckpt_path: str | Path, output: str | Path, trust_checkpoint: bool = False) -> RunResult:
    """Write the model, `slp_runtime`, its requirements and samples into a folder.

    A model that is one graph also gets `model.onnx`, `model.json` and, for a transformer, `tokenizer.json`.
    """
    model, folder = FinishedModel.load(ckpt_path, trust_checkpoint), Path(output).expanduser()
    if folder.is_file() or any((folder / name).exists() for name in (_GRAPH, DESCRIPTION)):
        raise InputError(f"{folder} is a file, or already holds an export. Choose another --output folder.")
    require_absent([folder / name for name in (_GRAPH_DESCRIPTION, PACKAGE, SAMPLES)], "--output folder")
    # A project's own list stays as it is.
    requirements = f"{PACKAGE}/{REQUIREMENTS}" if (folder / REQUIREMENTS).exists() else REQUIREMENTS
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        draft, networks = Path(scratch), _networks_of_one_graph(model)
        names = _write_whole_graph(model, networks, draft) if networks else {}
        if networks and has_own_preprocessing(networks[0].encoder):
            notes = [
                f"{PACKAGE} is left out: it cannot preprocess as {type(networks[0].encoder).__name__} does."
            ]
        else:
            _write_runtime(model, networks, draft, requirements)
            names |= {"package": PACKAGE, "requirements": requirements, "samples": SAMPLES}
            notes = [f"The export differs from the checkpoint. {found}" for found in disagreements(draft)]
        # The files that mark a folder as an export come last.
        written = sorted(draft.iterdir(), key=lambda path: path.name in (_GRAPH, DESCRIPTION))
        require_absent([folder / path.name for path in written], "--output folder")
        for path in written:
            path.rename(folder / path.name)
    return RunResult(files={key: folder / name for key, name in names.items()}, notes=notes)


def _networks_of_one_graph(model: FinishedModel) -> list[Network]:
    """The model's networks, if the same tensors feed them all and nothing comes after them. Else none."""
    networks: Any = list(model.scorer.members) if isinstance(model.scorer, Ensemble) else [model.scorer]
    if not all(isinstance(one, Network) and not getattr(one.encoder, "embedder", None) for one in networks):
        return []
    shares = [one.text_evidence.matcher.shares for one in networks if one.text_evidence]
    settings = [(one.encoder.assets(), one.encoder.interface().preprocessing) for one in networks]
    return networks if all(one == group[0] for group in (shares, settings) for one in group) else []


def _write_whole_graph(model: FinishedModel, networks: list[Network], folder: Path) -> dict[str, str]:
    """Write the graph with all that a program in any language needs to feed it, and name the files."""
    interface = write_graph(folder / _GRAPH, networks, ["logits", "probs"], model.calibration)
    names = {"graph": _GRAPH, "description": _GRAPH_DESCRIPTION}
    for name, content in interface.files.items():
        names[name.partition(".")[0]] = name
        (folder / name).write_text(content, encoding="utf-8")
    limit = np.finfo(np.float32).max
    description = {
        "slp_lightning_version": __version__,
        "kind": model.scorer.kind,
        "inputs": {
            name: str(example.dtype).removeprefix("torch.") for name, example in interface.examples.items()
        },
        "preprocessing": interface.preprocessing,
        "label_names": model.label_names,
        "unproven_labels": model.unproven_labels,
        # JSON has no infinity, which stands for a label that is never predicted.
        "logit_thresholds": model.thresholds.clip(-limit, limit).tolist(),
        "top_k": model.top_k,
        "calibration": {key: values.tolist() for key, values in vars(model.calibration).items()},
    }
    write_json(folder / _GRAPH_DESCRIPTION, description)
    return names


def _write_runtime(model: FinishedModel, networks: list[Network], folder: Path, requirements: str) -> None:
    converter = Converter(folder)
    uses_graph = networks and not all(map(is_sparse_linear, networks))
    scorer = converter.graph(folder / _GRAPH, networks) if uses_graph else converter.scorer(model.scorer)
    contents = Contents(
        version=__version__,
        kind=model.scorer.kind,
        label_names=model.label_names,
        columns=converter.columns,
        scorer=scorer,
        thresholds=model.thresholds,
        slopes=model.calibration.slopes,
        offsets=model.calibration.offsets,
        top_k=model.top_k,
        unproven_labels=model.unproven_labels,
        reads_names=reads_names(model.scorer),
    )
    save(contents, folder)
    write_package(folder)
    write_requirements(folder / requirements, converter.libraries)
    write_samples(folder, model, converter.columns)
