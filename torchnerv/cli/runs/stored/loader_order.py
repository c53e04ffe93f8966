"""A loader of the user's as one that gives each of its rows once, in the data's own order."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch.utils import data as torch_data

from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.loaders import EvaluationLoader, TrainingLoader
from torchnerv.errors import UserError

_OVER_ALL_ROWS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
)


def _keys(sampler: Iterable[Any], batched: bool) -> list[Any]:
    drawn = [key for batch in sampler for key in batch] if batched else list(sampler)
    return [int(key) if getattr(key, "ndim", None) == 0 else key for key in drawn]


def _rows(sampler: Any, batched: bool = False) -> list[Any] | None:
    """Return the keys of the rows that a sampler stands for, or None for the whole dataset."""
    if type(sampler) in _OVER_ALL_ROWS:
        return None
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        sampler = sampler.indices
    first, second = _keys(sampler, batched), _keys(sampler, batched)
    if all(isinstance(key, Integral) for key in first):
        first, second = sorted(set(first)), sorted(set(second))
    if ascii(first) != ascii(second):
        raise UserError(
            f"the loader's {type(sampler).__name__} draws other rows each time: give the "
            "DataModule a predict_dataloader without it"
        )
    return first


def _data_loader(loader: torch_data.DataLoader[Any]) -> torch_data.DataLoader[Any]:
    size, workers, batches = loader.batch_size, loader.num_workers, loader.batch_sampler
    rows: Any
    if isinstance(loader.dataset, torch_data.IterableDataset):
        rows, workers = None, min(1, workers)  # several would take turns
    elif type(batches) is torch_data.BatchSampler:
        rows, size = _rows(batches.sampler), batches.batch_size
    elif batches is not None:  # it may group rows of one length, which alone can be stacked
        rows, size = _rows(batches, batched=True), 1
    elif type(whole := loader.sampler) is torch_data.BatchSampler:  # the dataset makes the batches
        keys = _rows(whole.sampler) or range(len(loader.dataset))  # type: ignore[arg-type]
        rows = torch_data.BatchSampler(keys, whole.batch_size, drop_last=False)
    else:
        rows = _rows(loader.sampler)
    return torch_data.DataLoader(
        loader.dataset,
        size,
        sampler=rows,
        num_workers=workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def in_order(loader: Any) -> Any:
    """Return a loader that neither shuffles nor drops rows, and cuts no sequence into pieces."""
    if isinstance(loader, EvaluationLoader | TrainingLoader):
        loader = loader.buffer
    if isinstance(loader, Buffer):
        loader.for_prediction()
    # A subclass may do anything in `__iter__`, which one that is in order already must keep.
    if not isinstance(loader, torch_data.DataLoader) or _is_in_order(loader):
        return loader
    return _data_loader(loader)


def _is_in_order(loader: torch_data.DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return loader.num_workers < 2 and not loader.drop_last
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    sequential = type(loader.sampler) is torch_data.SequentialSampler
    return sequential and loader.in_order and not (own_batches or loader.drop_last)
