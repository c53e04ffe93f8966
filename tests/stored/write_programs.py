"""Writes an exported program of a GRU, with the release that is installed.

python write_programs.py FOLDER
"""

import sys
from pathlib import Path

import torch

from torchnerv.nn import GRU

folder = Path(sys.argv[1])
torch.manual_seed(0)
gru, x = GRU(2, 3, reset_after=False, bidirectional=True), torch.randn(5, 2, 2)
program = torch.export.export(gru, (x,), dynamic_shapes=({0: torch.export.Dim("steps")},))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # which has the paths of the source files
torch.export.save(program, folder / "gru.pt2")
torch.save((x := torch.randn(7, 2, 2), gru(x)), folder / "gru_call.pt")
