"""An exported model beside `Predictor` and fastText: the start, a single row, many rows, and the memory.

    python -m benchmarks.runtime ROWS.csv RUN/best.ckpt [RUN2/best.ckpt ...]

The rows need a `text` column, and `tags` for fastText. Each checkpoint is exported once, into `exported`
beside it. Every figure is the CPU time of a process of its own, on one thread.
"""

import csv
import gzip
import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks._processes import OURS

NUM_ROWS = 1000
MEASURE = """
import json, resource, statistics, sys, time
path, texts = sys.argv[1], json.load(sys.stdin)
{load}
predict(texts[:1])
start, rows = time.process_time(), []
for text in texts[:300]:
    before = time.process_time()
    predict([text])
    rows.append(time.process_time() - before)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
before = time.process_time()
records = predict(texts)
many = len(texts) / (time.process_time() - before)
records = [[one["labels"], one["scores"]] for one in records if isinstance(one, dict)]
json.dump([start, statistics.median(rows), many, peak, records], sys.stdout)
"""
RUNTIME = "from slp_runtime import Model; predict = Model(path).predict"
PREDICTOR = "from slp_lightning import Predictor; predict = Predictor.load(path).predict"
FASTTEXT = "import fasttext; model = fasttext.load_model(path); predict = lambda t: model.predict(t, k=-1)"
# The sizes of its tutorial. One epoch will do, since its speed does not depend on how well it has learnt.
TRAIN_FASTTEXT = """
import fasttext, sys
settings = dict(wordNgrams=2, bucket=200_000, dim=50, loss="ova", epoch=1, lr=0.5, thread=1, verbose=0)
fasttext.train_supervised(sys.argv[1], **settings).save_model(sys.argv[2])
"""


def read_rows(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def measure(name: str, python: str, code: Path, load: str, model: Path, texts: list[str]) -> list[Any]:
    """Print a row of the table, and return the records. `code` is the folder to import from."""
    settings = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [python, "-c", MEASURE.format(load=load), model],
        input=json.dumps(texts).encode(),
        cwd=code,
        env=os.environ | settings,
    )
    start, row, many, peak, records = json.loads(output)
    print(f"| {name} | {start:.2f} s | {1000 * row:.2f} ms | {many:,.0f} | {peak:.0f} MB |", flush=True)
    return records


def agreement(first: list[Any], second: list[Any]) -> str:
    pairs = list(zip(first, second, strict=True))
    same = sum(one[0] == other[0] for one, other in pairs)
    gap = max(abs(value - other[1].get(name, 0)) for one, other in pairs for name, value in one[1].items())
    return f"the same labels on {same:,} of {len(pairs):,} rows, and probabilities within {gap:.1e}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--python", default=sys.executable, help="A Python with only the requirements.")
    parser.add_argument("--fasttext", nargs=2, metavar=("PYTHON", "TRAIN"), help="Its Python, and its rows.")
    given = parser.parse_args()
    texts, here, notes = (
        [row["text"] for row in read_rows(given.rows)[:NUM_ROWS]],
        Path(__file__).parents[1],
        [],
    )

    print("| | Start | One row | Rows a second | Memory |\n|---|---|---|---|---|")
    for checkpoint in (path.absolute() for path in given.checkpoints):
        name, folder = checkpoint.parent.name, checkpoint.with_name("exported")
        if not folder.exists():
            command = [*OURS, "export", "--ckpt_path", checkpoint, "--output", folder]
            subprocess.run(command, check=True, stdout=sys.stderr)
        light = measure(f"{name}, exported", given.python, folder, RUNTIME, folder, texts)
        full = measure(f"{name}, Predictor", sys.executable, here, PREDICTOR, checkpoint, texts)
        notes.append(f"{name}, exported and Predictor: {agreement(light, full)}.")
    if given.fasttext:
        python, train = given.fasttext
        with TemporaryDirectory() as scratch:
            rows, model = Path(scratch, "train.txt"), Path(scratch, "model.bin")
            lines = (
                " ".join([*(f"__label__{tag}" for tag in row["tags"].split("|")), *row["text"].split()])
                for row in read_rows(Path(train))
            )
            rows.write_text("\n".join(lines), encoding="utf-8")
            subprocess.run([python, "-c", TRAIN_FASTTEXT, rows, model], check=True)
            measure("fastText", python, Path(scratch), FASTTEXT, model, texts)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
