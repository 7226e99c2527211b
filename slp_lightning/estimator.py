"""The recipes as a scikit-learn estimator."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from scipy import sparse
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from slp_lightning.data.formats import ReadOptions, Rows, read_rows
from slp_lightning.data.memory import Targets, as_inputs, labelled_rows
from slp_lightning.errors import InputError
from slp_lightning.inference.model import FinishedModel
from slp_lightning.inference.predictor import Predictor
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.runs.config import Config, Layer, as_list, flatten, layer, merge
from slp_lightning.utils.class_paths import builtin

_ROWS_AT_ONCE = 256
_LEAST_PROBABILITY = 1e-15


class MultiLabelClassifier(ClassifierMixin, MultiOutputMixin, BaseEstimator):
    """Trains, calibrates and thresholds a multi-label model on data in memory, and writes no file.

    Args:
        recipe: A shipped recipe's name such as `"text"`, a config file, a config as a dict, or a list of
            these to layer. By default `auto`, which chooses from the data.
        overrides: Settings over the recipe, such as `{"trainer.max_epochs": 3}`. `set_params`, and so a
            parameter grid, also takes each by itself, as in `trainer__max_epochs`.
        random_state: The seed of the weights and the sampling.
        progress_bar: Show the training's progress.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        model_: The `FinishedModel`, which `Predictor` takes too.
    """

    def __init__(
        self,
        recipe: Layer | list[Layer] | None = None,
        overrides: Config | None = None,
        *,
        random_state: Any = 0,
        progress_bar: bool = True,
    ) -> None:
        self.recipe, self.overrides = recipe, overrides
        self.random_state, self.progress_bar = random_state, progress_bar

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on all the rows. The epoch and the thresholds are chosen on rows that it holds out itself.

        Args:
            X: Texts; image paths, PIL images or arrays; a dense or sparse matrix; or a DataFrame, whose
                columns are found as in a file.
            y: A list of labels for each row, or a matrix of 0 and 1 with NaN where that is not known. A
                DataFrame that holds its own labels needs none.
        """
        # Imported late, so that a program which only predicts does not wait for Lightning.
        from slp_lightning.runs.fit import fit_model

        recipes = [_as_layer(recipe) for recipe in as_list(self.recipe or "auto")]
        rows, targets = _training_rows(X, y, layer([*recipes, self.overrides or {}]).get("data") or {})
        seed = self.random_state
        settings = {
            "seed_everything": int(
                seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
            ),
            "data": {"class_path": f"{rows.kind.title()}Files", "test_fraction": 0},
            "trainer": {"enable_progress_bar": self.progress_bar},
        }
        self.model_ = fit_model([*recipes, settings, _plain(self.overrides or {})], rows)
        self.classes_, self._form = _as_classes(targets.classes), targets.form
        self._note_features(X)
        return self

    def predict(self, X: Any) -> Any:
        """Each row's labels, in the form of the fitted `y`: lists, or a dense or sparse 0/1 matrix."""
        probs, predicted = self._decide(X)
        if self._form != "lists":
            return sparse.csr_array(predicted, dtype=int) if self._form == "sparse" else predicted.astype(int)
        chosen = map(np.flatnonzero, predicted)
        return [
            self.classes_[labels[np.argsort(-row[labels], kind="stable")]].tolist()
            for row, labels in zip(probs, chosen, strict=True)
        ]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Rows x `classes_` calibrated probabilities."""
        return self._decide(X)[0]

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of `predict_proba`. From that, scikit-learn's scorers would take one of two labels."""
        return logit(self.predict_proba(X).astype(float).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose labels are all right, as in scikit-learn. `y` may have any form."""
        check_is_fitted(self)
        names = self.classes_.tolist()
        is_named = hasattr(y, "columns") and (self._form == "lists" or not set(names).isdisjoint(y.columns))
        truth, predicted = Targets.of(y, None if is_named else names), self._decide(X)[1]
        column = {label: position for position, label in enumerate(self.classes_.tolist())}
        positions = np.array([column.get(label, -1) for label in truth.classes], dtype=int)
        # A last column, never predicted, stands for every label that the model lacks.
        predicted = np.pad(predicted, ((0, 0), (0, 1)))
        if truth.unknown is not None:
            predicted[:, positions] &= ~truth.unknown.toarray()
        hits = truth.known.multiply(predicted[:, positions]).sum(1)
        is_right = (hits == truth.known.sum(1)) & (hits == predicted.sum(1))
        return float(np.average(is_right, weights=sample_weight))

    def save(self, path: str | Path) -> None:
        """Write a checkpoint like a run's `best.ckpt`, which the commands and `Predictor` take too."""
        check_is_fitted(self)
        own = {"classes": self.classes_.tolist(), "form": self._form, "params": self.get_params()}
        own |= {
            name: getattr(self, name)
            for name in ("n_features_in_", "feature_names_in_")
            if hasattr(self, name)
        }
        stored = json.loads(json.dumps(own, default=_as_json))
        replace(self.model_, config=self.model_.config | {"estimator": stored}).save(path)

    @classmethod
    def load(cls, path: str | Path, trust_checkpoint: bool = False) -> Self:
        """A fitted estimator, from `save` or from any finished model. The latter predicts lists of labels."""
        model = FinishedModel.load(path, trust_checkpoint)
        own = model.config.get("estimator", {"classes": model.label_names, "form": "lists", "params": {}})
        self = cls(**own["params"])
        self.model_, self.classes_, self._form = model, _as_classes(own["classes"]), own["form"]
        if "n_features_in_" in own:
            self.n_features_in_ = own["n_features_in_"]
        if "feature_names_in_" in own:
            self.feature_names_in_ = np.array(own["feature_names_in_"], dtype=object)
        return self

    def set_params(self, **params: Any) -> Self:
        """A name with `__` or a dot in it, such as `model__optimizer__lr`, sets one override."""
        own = {name: value for name, value in params.items() if "__" not in name and "." not in name}
        super().set_params(**own)
        for name in params.keys() - own.keys():
            setting = {name.removeprefix("overrides__").replace("__", "."): params[name]}
            self.overrides = merge(flatten(self.overrides or {}), flatten(setting))
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.string = tags.input_tags.allow_nan = True
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, False
        tags.target_tags.single_output = False
        return tags

    def _note_features(self, X: Any) -> None:
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                delattr(self, name)
        if self.model_.scorer.kind == "table":
            validate_data(self, X, skip_check_array=True)

    def _decide(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and the decisions, over `classes_`. A label that had no training row gets 0."""
        check_is_fitted(self)
        kind = self.model_.scorer.kind
        if kind == "table" and not self.model_.layout:
            X = as_inputs(np.asarray(X) if hasattr(X, "columns") else X, kind)[1].values  # type: ignore[union-attr]
            validate_data(self, X, reset=False, skip_check_array=True)
        elif (
            kind != "table"
            and not hasattr(X, "columns")
            and len(X)
            and not isinstance(next(iter(X)), Mapping)
        ):
            X = as_inputs(X, kind)[1]
        column = {str(label): position for position, label in enumerate(self.classes_)}
        columns = [column[name] for name in self.model_.label_names]
        results = []
        for found in Predictor(self.model_).decide(X, _ROWS_AT_ONCE if kind == "table" else 32):
            results.append(np.zeros((len(found), len(column)), dtype=found.dtype))
            results[-1][:, columns] = found
        return results[0], results[1]


def _training_rows(X: Any, y: Any, data: Config) -> tuple[Rows, Targets]:
    """Read as the config's `data` block says. Its class settles the kind of input, if it has one."""
    options = ReadOptions(**{one.name: data[one.name] for one in fields(ReadOptions) if one.name in data})
    named = str(data.get("class_path")).lower()
    kind = next((kind for kind in get_args(Kind) if named.endswith(f"{kind}files")), None)
    if y is not None:
        targets = Targets.of(y, separator=options.label_separator)
        return labelled_rows(X, targets, options, kind), targets
    if not hasattr(X, "columns"):
        raise InputError(
            "MultiLabelClassifier requires y to be passed, but the target y is None. Only a DataFrame can "
            "hold its own labels."
        )
    rows = read_rows(X, options, kind=kind)
    return rows, Targets(rows.label_names, rows.targets, rows.unknown, "lists")


def _as_layer(recipe: Layer) -> Layer:
    is_a_name = isinstance(recipe, str) and not Path(recipe).suffix
    return f"configs/{recipe}.yaml" if is_a_name else recipe


def _as_classes(labels: list[Any]) -> np.ndarray:
    return np.array(labels, dtype=int if all(type(label) is int for label in labels) else object)


def _plain(settings: Any) -> Any:
    """A grid's values are often NumPy's, which the parser does not take for numbers."""
    if isinstance(settings, dict):
        return {key: _plain(value) for key, value in settings.items()}
    return builtin(list(settings) if isinstance(settings, tuple) else settings)


def _as_json(value: Any) -> Any:
    """Data that the parameters hold, such as a DataFrame to validate on, is not saved with them."""
    return builtin(value) if isinstance(value, np.generic | np.ndarray | Path) else None
