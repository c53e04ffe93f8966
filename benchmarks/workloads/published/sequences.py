"""Tagging, spiking, speech, recurrent cells and state-space models."""

import torch

from .workload import Case, workload


@workload("Tagging", "pytorch-crf", "CRF, 32 sentences of up to 60 words, 17 tags")
def crf() -> Case:
    from torchcrf import CRF

    emissions, tags = torch.randn(60, 32, 17, requires_grad=True), torch.randint(17, (60, 32))
    mask = torch.arange(60)[:, None] < torch.randint(20, 61, (32,))
    return Case(CRF(17), lambda model: model(emissions, tags, mask, reduction="mean"), torch.neg)
