"""From a user's file to rows, and from predictions to a file. Nothing here imports torch."""

from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.reading import read_rows
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.formats.streaming import Chunk, stream_inputs

__all__ = ["Chunk", "ReadOptions", "Rows", "read_rows", "stream_inputs"]
