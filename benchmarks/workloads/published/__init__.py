"""Models from PyPI whose time loops are in Python, each built by its own package."""

from . import dynamics, sequences
from .workload import WORKLOADS, Case

__all__ = ["WORKLOADS", "Case", "dynamics", "sequences"]
