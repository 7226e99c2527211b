"""Write delicious as three CSV files of words and tags, to try a text recipe on 983 named labels.

python benchmarks/delicious_as_text.py FOLDER
"""

import csv
import sys
from pathlib import Path

from scipy import sparse

from slp_lightning.data.benchmarks import TableBenchmark


def main(folder: Path) -> None:
    data = TableBenchmark(name="delicious")
    data.prepare_data()
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in data.splits.present().items():
        words_by_row, tags_by_row = sparse.lil_array(rows.inputs.values).rows, rows.targets.tolil().rows
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "tags"])
            for words, tags in zip(words_by_row, tags_by_row, strict=True):
                text = " ".join(rows.inputs.names[word] for word in words)
                writer.writerow([text, "|".join(rows.label_names[tag].removeprefix("TAG_") for tag in tags)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
