"""Reading an offline W&B run back. W&B ships no reader, so this parses its log file."""

import json
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path

_FILE_HEADER, _BLOCK = 7, 32768
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@dataclass
class OfflineRun:
    """One `offline-run-*` folder. `summary` has what was set explicitly; W&B adds each key's last value."""

    folder: Path
    id: str = ""
    name: str = ""
    project: str = ""
    group: str = ""
    job_type: str = ""
    config: dict = field(default_factory=dict)
    history: list[dict] = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    exit_code: int | None = None
    resumes: bool | None = None

    def values(self, key):
        """All that was logged under a key, in order."""
        return [row[key] for row in self.history if key in row]

    def file(self, key):
        """The file of the last table, image or page that was logged under a key."""
        return self.folder / "files" / self.values(key)[-1]["path"]

    def table(self, key):
        """The last table under a key, as one dict a row."""
        table = json.loads(self.file(key).read_text(encoding="utf-8"))
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def read_runs(run_dir):
    """The offline runs in one of our run folders, oldest first. A resumed run has one for each start."""
    return [_read_whole(path) for path in sorted(Path(run_dir).glob("wandb/offline-run-*/run-*.wandb"))]


def read_run(run_dir):
    (run,) = read_runs(run_dir)
    return run


def _read_whole(path):
    """Older versions of W&B are still writing the file when `finish` returns."""
    deadline = time.monotonic() + 5
    while (run := _read(path)).exit_code is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return run


def _read(path):
    run = OfflineRun(path.parent)
    for record in _records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "run":
                run.id, run.name, run.project = record.run.run_id, record.run.display_name, record.run.project
                run.group, run.job_type = record.run.run_group, record.run.job_type
                run.resumes = getattr(record.run, "resume", None)  # Older versions do not record it.
                _update(run.config, record.run.config.update)
            case "config":
                _update(run.config, record.config.update)
            case "history":
                run.history.append(_update({}, record.history.item))
            case "summary":
                _update(run.summary, record.summary.update)
            case "artifact":
                run.artifacts.append(record.artifact)
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def _update(tree, items):
    for item in items:
        *parents, last = item.nested_key or [item.key]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = json.loads(item.value_json)
    return tree


def _records(data):
    """The file is in LevelDB's log format: records, cut into chunks that never cross a block's end."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, parts = _FILE_HEADER, []
    while position + _CHUNK_HEADER.size <= len(data):
        if (room := _BLOCK - position % _BLOCK) < _CHUNK_HEADER.size:
            position += room
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size + length
        if position > len(data):
            return  # W&B is still writing it.
        parts.append(data[position - length : position])
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(b"".join(parts))
            parts = []
