"""How much memory a device has free, and the refusal of what needs more."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchnerv.errors import UserError

HOST = torch.device("cpu")

_SMALL = 2**24  # bytes that are not worth a question to the system
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups, by its controller's name: the files with the limit and
# the use, and the start of the statistics that count the page cache, which gives way.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _left_in_control_groups() -> Iterator[int]:
    """Yield the bytes left under each limit of a container or a Slurm job around this process."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        (limit, used, prefix), group = _ACCOUNTS[controller], Path(name.lstrip("/"))
        for folder in (_GROUPS / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or its limit is "max"
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield left + sum(map(int, cache))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    left = [psutil.virtual_memory().available, *_left_in_control_groups()]
    if psutil.LINUX and (most := (own := psutil.Process()).rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        left.append(most - own.memory_info().vms)
    return max(0, min(left))


def require_free(needed: int, device: torch.device, what: str, cure: str) -> None:
    """Refuse to go on unless the device has that many bytes free for `what`."""
    if needed > _SMALL and needed > (free := free_bytes(device)):
        raise UserError(
            f"the buffer needs {needed:,} bytes on {device} ({what}), and {free:,} are free: {cure}"
        )
