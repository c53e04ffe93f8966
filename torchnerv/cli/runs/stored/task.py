"""A run's task, rebuilt from its checkpoint."""

from typing import Any

from torchnerv.errors import UserError
from torchnerv.nn import pack_binary
from torchnerv.serialization import specs
from torchnerv.serialization.checkpoint import KEY, Checkpoint
from torchnerv.serialization.specs import build_loss
from torchnerv.tasks import Task


def own_target(checkpoint: Checkpoint, section: str) -> str | None:
    """Return what a section names, if it is the user's own code. Nothing is imported."""
    spec = checkpoint.section(section, trust=True)
    target = spec.get("_target_") if isinstance(spec, dict) else None
    return None if target is None or str(target).startswith("torchnerv.") else str(target)


def stored_task(checkpoint: Checkpoint, trust: bool, **options: Any) -> Task:
    """Build the task as training did, with the weights that it has before its `setup`.

    Args:
        checkpoint: A run's, or an export.
        trust: Whether it may name the user's own classes.
        options: The task's arguments that come from the data.
    """
    spec = checkpoint.section("task", trust)
    options["loss"] = build_loss(checkpoint.section("loss", trust))
    if not (own := own_target(checkpoint, "task")):
        return specs.build(spec, model=checkpoint.model(trust), **options)
    model = specs.build(checkpoint.section("model", trust))
    options |= {k: specs.build(checkpoint.section(k, trust)) for k in ("optimizer", "scheduler")}
    options["model"] = pack_binary(model) if checkpoint.is_export else model
    task = specs.build(spec, config=checkpoint.contents[KEY]["config"], **options)
    # A task of the user's may wrap the model, so the weights are loaded through the task.
    missing, _ = task.load_state_dict(checkpoint.contents["state_dict"], strict=False, assign=True)
    if checkpoint.is_export and (lost := [k for k in missing if not k.startswith("loss.")]):
        raise UserError(f"an export lacks the {lost[0]} of {own}: give its run folder")
    return task
