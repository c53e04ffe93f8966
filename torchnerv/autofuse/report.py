"""Writes the text of `fusion_report`."""

from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torchnerv.autofuse import layers
from torchnerv.autofuse.fusion import Fusion
from torchnerv.autofuse.instances import has_kernels
from torchnerv.autofuse.records import LoopRecord
from torchnerv.autofuse.subclasses import original_class


def describe(fusions: Iterable[Fusion], model: nn.Module | None) -> str:
    """Return a line for each loop, each function without source and each recurrent layer."""
    loops = [loop for fusion in fusions for loop in fusion.loops.values()]
    lines = [*map(_loop, sorted(loops, key=lambda loop: (loop.file, loop.line)))]
    for fusion in fusions:
        for code, cause in fusion.unread.items():
            place = f"{code.co_filename}:{code.co_firstlineno} in {code.co_qualname}"
            lines.append(f"plain  {place}: it runs as it was loaded, since {cause}")
    return "\n".join([*(lines or ["no loop has run"]), *_layers(model)])


def _loop(loop: LoopRecord) -> str:
    place = f"{loop.file}:{loop.line} in {loop.function}"
    if loop.fused_steps:
        return f"fused  {place}: {loop.steps} steps, {loop.fused_steps} of them in kernels"
    cause = " ".join(str(loop.cause).split())
    return f"plain  {place}: {loop.steps} steps, {cause}"


def _layers(model: nn.Module | None) -> Iterator[str]:
    for name, module in model.named_modules() if model is not None else ():
        kind = original_class(type_before_parametrizations(module))
        if layers.torch_class(kind):
            layer = f"layer  {name} ({kind.__name__})" if name else f"layer  {kind.__name__}"
            if has_kernels(module):
                yield f"{layer} has torchnerv's kernels"
            elif cause := layers.why_no_kernels(kind):
                yield f"{layer} runs as torch's, since {cause}"
