"""The insides of Lightning's trainer. Importing this does not load Lightning."""

import sys
from typing import Any

import torch


def attached_trainer(module: Any) -> Any:
    """Return a LightningModule's trainer or None, where its `trainer` would raise."""
    return module._trainer


def training_fetcher(trainer: Any) -> Any:
    """Return what draws the training batches, with its `length` and its count of `fetched`."""
    return trainer.fit_loop._data_fetcher


def recount_batches(trainer: Any, loader: Any, length: int) -> bool:
    """Tell the running loop of `fit` its only loader's new length. Returns whether there is one."""
    fit = trainer.fit_loop
    loop = fit if trainer.training else fit.epoch_loop.val_loop
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    if trainer.sanity_checking or fetcher is None or combined.flattened != [loader]:
        return False
    limit = trainer.limit_train_batches if trainer.training else trainer.limit_val_batches
    count = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    combined.limits[0] = fetcher.length = count
    if trainer.training:
        fit.max_batches = count
        if isinstance(share := trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(count * share))
    return True


def trainer_setting_up(loader: object) -> Any:
    """Return the trainer whose `fit` is at this moment setting up that training loader, or None.

    Lightning tells a loader nothing of its trainer, so this looks among the callers.
    """
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code.co_qualname == "_FitLoop.setup_data":
            loop = frame.f_locals["self"]
            loaders = getattr(loop._combined_loader, "flattened", ())
            return loop.trainer if any(each is loader for each in loaders) else None
    return None


def take_loader_states(trainer: Any) -> list[dict[str, Any]]:
    """Return a checkpoint's states of the training loaders, unless Lightning has applied them."""
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    return states


def validates_next(trainer: Any) -> bool:
    """Whether a validation follows the training batch that is ending."""
    return trainer.fit_loop.epoch_loop._should_check_val_fx(training_fetcher(trainer))


def set_logger_step(trainer: Any, step: int) -> None:
    """Set the step under which loggers file the next metrics."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Stop Lightning from asking rank 0 before every batch, with a wait, whether SIGTERM came."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


class BeforeTransfer:
    """Gives a LightningModule a look at each batch just before it is moved to the device.

    Lightning warns of a module that overrides the public hooks whenever it has a DataModule too.
    """

    def before_transfer(self, batch: Any, device: torch.device) -> Any:
        return batch

    def _call_batch_hook(self, hook_name: str, batch: Any, *args: Any) -> Any:
        if hook_name == "transfer_batch_to_device":
            batch = self.before_transfer(batch, args[0])
        return super()._call_batch_hook(hook_name, batch, *args)  # type: ignore[misc]
