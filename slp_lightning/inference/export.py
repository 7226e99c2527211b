"""A finished model as a folder that works alone, and as one ONNX graph where it can be one."""

import re
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from slp_lightning import __version__
from slp_lightning.errors import InputError
from slp_lightning.inference.explain import is_linear_table, reads_names
from slp_lightning.inference.graphs import Converter, has_own_preprocessing, is_sparse_linear, write_graph
from slp_lightning.inference.model import FinishedModel
from slp_lightning.inference.predictor import Predictor
from slp_lightning.inference.standalone import PACKAGE, write_package
from slp_lightning.models.network import Ensemble, Network
from slp_lightning.preprocessing.label_names import name_words
from slp_lightning.preprocessing.privacy import KEPT_ROWS_NOTE
from slp_lightning.preprocessing.schema import Schema
from slp_lightning.runtime.model import DESCRIPTION, SAMPLES, Contents, disagreements, save
from slp_lightning.utils.files import guarding, require_free, write_json

REQUIREMENTS, DOCKERFILE = "requirements.txt", "Dockerfile"
_GRAPH, _GRAPH_DESCRIPTION = "model.onnx", "model.json"
_OUTPUTS = re.compile(
    r"model\.(onnx|json)|runtime(\.json|\.npz|-\d+\.onnx)|slp_runtime|(samples|tokenizer)\.json|sample-\d\.png"
)
_NUM_SAMPLES = 3
_LAYOUT = (
    *("format", "header", "num_columns", "image_column", "id_column", "group_column", "time_column"),
    *("label_columns", "label_names"),
)
_PATH_OPTIONS = ("image_root", "label_aliases")
_FOR_SERVING = """\
# Only `serve` needs the rest.
httptools>=0.7
prometheus-client>=0.20
pydantic>=2.8
starlette>=1.11
uvicorn>=0.58
uvloop>=0.21; sys_platform != 'win32'
"""
_IMAGE = """\
# docker build -t tagger -f {dockerfile} . && docker run -p 127.0.0.1:8000:8000 -e SLP_API_KEY tagger
FROM python:{python}-slim
WORKDIR /model
COPY {requirements} ./
RUN pip install --no-cache-dir -r requirements.txt
COPY --chown=nobody {package} {package}/
COPY --chown=nobody {files} ./
USER nobody
RUN python -m {package}
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["python", "-m", "{package}", "serve", "--host", "0.0.0.0"]
"""


class Exported(NamedTuple):
    """The paths that were written, by what they hold, and what a user should know of them."""

    files: dict[str, Path]
    notes: list[str]


@guarding()
def export(ckpt_path: str | Path, output: str | Path) -> Exported:
    """Write the model, `slp_runtime`, its requirements, samples and a Dockerfile into a folder.

    A model that is one graph also gets `model.onnx`, `model.json` and, for a transformer, `tokenizer.json`.

    Args:
        ckpt_path: A run's best.ckpt.
        output: The folder to write to.
    """
    model, folder = FinishedModel.load(ckpt_path), Path(output).expanduser()
    if folder.is_file():
        raise InputError(f"--output is the file {folder}, but must be a folder.")
    earlier = [path for path in sorted(folder.glob("*")) if _OUTPUTS.fullmatch(path.name)]
    # A project's own files stay, and ours then go in the package. Exports with no server/ had no Dockerfile.
    for name, marker in ((REQUIREMENTS, PACKAGE), (DOCKERFILE, f"{PACKAGE}/runtime/server")):
        if (folder / marker).is_dir() and not (folder / PACKAGE / name).exists():
            earlier += folder.glob(name)
    require_free([folder / DESCRIPTION, *earlier])
    requirements, dockerfile = (
        f"{PACKAGE}/{name}" if any(path not in earlier for path in folder.glob(name)) else name
        for name in (REQUIREMENTS, DOCKERFILE)
    )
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
            _write_dockerfile(draft, dockerfile, requirements)
            names |= {"package": PACKAGE, "requirements": requirements, "samples": SAMPLES}
            names["dockerfile"] = dockerfile
            notes = [f"The export differs from the checkpoint. {found}" for found in disagreements(draft)]
        # The files that mark a folder as an export come last.
        written = sorted(draft.iterdir(), key=lambda path: path.name in (_GRAPH, DESCRIPTION))
        require_free(folder / path.name for path in written)
        for path in earlier if _holds_an_export(folder) else ():
            rmtree(path) if path.is_dir() else path.unlink()
        for path in written:
            path.replace(folder / path.name)
    if model.rule.ancestors is not None:
        notes.append(f"There is no {_GRAPH}, as it would not add the labels' parents. {PACKAGE} does.")
    notes += [KEPT_ROWS_NOTE] if model.keeps_rows else []
    return Exported(files={key: folder / name for key, name in names.items()}, notes=notes)


def _holds_an_export(folder: Path) -> bool:
    """If not, a file with a name such as tokenizer.json is somebody else's."""
    described = (b"slp_lightning_version" in path.read_bytes() for path in folder.glob(_GRAPH_DESCRIPTION))
    return (folder / PACKAGE).is_dir() or any(described)


def _networks_of_one_graph(model: FinishedModel) -> list[Network]:
    """The model's networks, if the same tensors feed them all and nothing comes after them. Else none."""
    if model.rule.ancestors is not None:
        return []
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
        "columns": Schema.of(model.layout).types(),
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
    predictor = Predictor(model)
    contents = Contents(
        **vars(model.rule),
        version=__version__,
        kind=predictor.kind,
        columns=predictor.columns,
        schema=predictor.schema,
        layout=_public_layout(model.layout),
        batch_size=predictor.batch_size,
        scorer=scorer,
        reads_names=reads_names(model.scorer),
        keeps_rows=model.keeps_rows,
        is_linear_table=is_linear_table(model.scorer),
    )
    converter.libraries |= {"python-dateutil"} if predictor.schema.dates else set()
    save(contents, folder)
    write_package(folder)
    # The versions with which the samples are checked.
    pins = [f"{name}=={_version(name)}\n" for name in sorted(converter.libraries)]
    (folder / requirements).write_text("".join(pins) + _FOR_SERVING, encoding="utf-8")
    _write_samples(folder, predictor)


def _version(library: str) -> str:
    # ONNX Runtime is also installed under other names, such as onnxruntime-gpu.
    found = import_module(library).__version__ if library == "onnxruntime" else version(library)
    return found.partition("+")[0]


def _public_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """What it takes, beside the schema, to read a later file. It names no path of this machine."""
    options = {key: value for key, value in layout.get("options", {}).items() if key not in _PATH_OPTIONS}
    return {key: layout[key] for key in _LAYOUT if key in layout} | {"options": options}


def _write_dockerfile(folder: Path, dockerfile: str, requirements: str) -> None:
    """It names each file, so that nothing else in the user's folder goes into the image."""
    files = sorted(path.name for path in folder.iterdir() if path.is_file() and path.name != REQUIREMENTS)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    text = _IMAGE.format(
        python=python,
        package=PACKAGE,
        dockerfile=dockerfile,
        requirements=requirements,
        files=" ".join(files),
    )
    (folder / dockerfile).write_text(text, encoding="utf-8")


def _write_samples(folder: Path, predictor: Predictor) -> None:
    """Made-up inputs, so that no training row leaves with the model, and what the checkpoint says of them."""
    rng, model = np.random.default_rng(0), predictor.model
    inputs: list[Any]
    if predictor.columns:
        inputs = [_made_up_row(predictor.schema, rng) for _ in range(_NUM_SAMPLES)]
    elif model.scorer.kind == "image":
        inputs = [f"sample-{number + 1}.png" for number in range(_NUM_SAMPLES)]
        for name in inputs:
            patches = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
            patches.resize((64, 48), Image.Resampling.BICUBIC).save(folder / name)
    else:
        commonest = np.argsort(model.label_counts)[::-1][:_NUM_SAMPLES]
        inputs = [f"A text about {' '.join(name_words(model.label_names[n]))}." for n in commonest]
        if predictor.schema.feature_names:
            inputs = [_made_up_row(predictor.schema, rng, text) for text in inputs]
    given = [folder / name for name in inputs] if model.scorer.kind == "image" else inputs
    pairs = zip(inputs, predictor.predict(given), strict=True)
    write_json(folder / SAMPLES, [{"input": one, "output": record} for one, record in pairs])


def _made_up_row(schema: Schema, rng: np.random.Generator, text: str = "") -> dict[str, Any]:
    by_type: Any = {"text": [text], "number": [0.0, 1.0, None], "date": ["2024-03-25", None]}
    choices = {
        name: by_type.get(kind) or schema.categories.get(name) or [None]
        for name, kind in schema.types().items()
    }
    return {name: values[rng.integers(len(values))] for name, values in choices.items()}
