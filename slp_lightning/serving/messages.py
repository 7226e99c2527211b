"""The bodies of requests and answers."""

import base64
import heapq
import math
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from slp_lightning.errors import InputError
from slp_lightning.inputs import EmbeddedImage, Kind

MOST_INPUTS, MOST_EXPLAINED = 1000, 32

Input = TypeVar("Input")
Cell = str | bool | int | float | None


class Query(BaseModel, Generic[Input]):
    """One `input` or several `inputs`: texts, image files in base64, or rows by column name."""

    model_config = ConfigDict(extra="forbid", strict=True, title="Query")

    input: Input | None = None
    inputs: list[Input] | None = Field(None, max_length=MOST_INPUTS, fail_fast=True)
    top_k: int | None = Field(None, ge=1, description="Give the scores of only this many labels, the best.")
    min_probability: float | None = Field(
        None, gt=0, le=1, description="One cut for all labels, in place of the model's thresholds."
    )
    explain: bool = Field(False, description="Add the reasons for each predicted label.")

    def model_inputs(self, kind: Kind) -> list[Any]:
        """The inputs as a model takes them. Nothing in them is ever taken for a path or an address."""
        if (self.input is None) == (self.inputs is None):
            raise InputError('Give either one "input" or a list of "inputs".')
        given: list[Any] = [self.input] if self.inputs is None else self.inputs
        if self.explain and len(given) > MOST_EXPLAINED:
            raise InputError(f"At most {MOST_EXPLAINED} inputs are explained at once. Send fewer.")
        readers: dict[Kind, Any] = {"text": _text, "image": _image, "table": _row}
        return [readers[kind](one, f"Input {number}") for number, one in enumerate(given, start=1)]


class Record(BaseModel):
    labels: list[str] = Field(description="The predicted labels, the most probable first.")
    scores: dict[str, float] = Field(description="Calibrated probabilities.")
    unproven: list[str] | None = Field(None, description="Those of the labels that have no training row.")
    explanations: dict[str, Any] | None = Field(None, description="With `explain`: each label's reasons.")


class Answer(BaseModel):
    predictions: list[Record] = Field(description="One for each input, in order.")


class Problem(BaseModel):
    detail: str = Field(description="What is wrong with the request.")


class Description(BaseModel):
    kind: Kind
    label_names: list[str]
    unproven_labels: list[str] = Field(description="Those with no training row, predicted from their names.")
    columns: dict[str, list[str] | None] | None = Field(
        description="For a table model: each column's categories, or null where it holds numbers."
    )
    max_inputs: int
    max_request_bytes: int


def answer_of(records: list[dict[str, Any]], top_k: int | None) -> dict[str, Any]:
    for number, record in enumerate(records, start=1):
        scores = record["scores"]
        if math.isnan(sum(scores.values())):
            raise InputError(f"Input {number} gets scores that are not numbers. Look for huge values in it.")
        if top_k:
            record["scores"] = {name: scores[name] for name in heapq.nlargest(top_k, scores, key=scores.get)}
    return {"predictions": records}


def _text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} has half of a surrogate pair, at character {error.start + 1}.") from None
    return text


def _image(text: str, name: str) -> EmbeddedImage:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return EmbeddedImage(base64.b64decode("".join(encoded.split()), validate=True), name)
    except ValueError:
        raise InputError(
            f"{name} is not base64. Send the image file's content: the server opens no path or address."
        ) from None


def _row(row: dict[str, Cell], name: str) -> dict[str, Cell]:
    # As text, a whole number of any size is read as a file's cell would be.
    return {column: str(cell) if type(cell) is int else cell for column, cell in row.items()}
