"""What a task needs, beside its weights, to go on exactly where a run stopped."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.tasks.calling import Batch
from torchnerv.utils.trees import mapped


def close_finished_epoch(loop: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would add a batch to it, and so shift the accumulation."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
        for counts in epochs.values():
            counts["completed"] = counts["processed"]


def rank_state(carried: Any, device: torch.device) -> dict[str, Any]:
    """Return this rank's carried recurrent state and the states of its generators, on the host."""
    rng = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        rng["cuda"] = torch.cuda.get_rng_state(device)
    return {"state": mapped(Tensor.cpu, Tensor, carried), "rng": rng}


def restore_rank(saved: dict[str, Any], batch: Batch, device: torch.device, dtype: Any) -> Any:
    """Set the generators as `rank_state` found them, and return the state to carry into `batch`."""
    torch.set_rng_state(saved["rng"]["cpu"])
    if device.type == "cuda" and "cuda" in saved["rng"]:
        torch.cuda.set_rng_state(saved["rng"]["cuda"], device)
    # Where every row starts anew the state is not needed, and the batch size may have changed.
    empty = batch["lengths"] == 0 if "lengths" in batch else False
    if "resets" in batch and (batch["resets"][0].bool() | empty).all():
        return None
    return mapped(
        lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None),
        Tensor,
        saved["state"],
    )
