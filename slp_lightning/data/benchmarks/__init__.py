"""The public data sets, each with the splits and label groups of its published protocol."""

from slp_lightning.data.benchmarks.base import Benchmark
from slp_lightning.data.benchmarks.reuters import Reuters
from slp_lightning.data.benchmarks.voc import VOCMLT, PascalVOC

__all__ = ["VOCMLT", "Benchmark", "PascalVOC", "Reuters"]
