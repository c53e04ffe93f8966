"""Token ids for libraries whose layer always multiplies its input by `w_ih`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.cells import Weights
from torchnerv.utils.ranges import checked_ids


def looks_up(directions: list[Weights]) -> bool:
    """Whether the looked-up columns of `w_ih` are narrower than one-hot rows."""
    gates, vocab_size = directions[0].w_ih.shape
    return len(directions) * gates < vocab_size


def as_features(ids: Tensor, directions: list[Weights]) -> tuple[Tensor, list[Weights]]:
    """Features and weights with the same product. One factor is an identity: the smaller one."""
    like = directions[0].w_ih
    gates, vocab_size = like.shape
    ids, width = checked_ids(ids, vocab_size), len(directions) * gates
    identity = torch.eye(min(vocab_size, width), dtype=like.dtype, device=like.device)
    if not looks_up(directions):
        return F.embedding(ids, identity), directions
    features = torch.cat([F.embedding(ids, weights.w_ih.t()) for weights in directions], dim=-1)
    pairs = zip(directions, identity.split(gates), strict=True)
    return features, [weights._replace(w_ih=rows) for weights, rows in pairs]
