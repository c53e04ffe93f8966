"""Writes the text of `fusion_report`."""

from collections.abc import Iterable, Iterator
from operator import length_hint

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torchnerv.autofuse import layers
from torchnerv.autofuse.fusion import Fusion
from torchnerv.autofuse.instances import has_kernels
from torchnerv.autofuse.iterators import ENDLESS
from torchnerv.autofuse.records import LoopRecord, Site
from torchnerv.autofuse.subclasses import original_class
from torchnerv.loops.describe import counted


def describe(fusions: Iterable[Fusion], model: nn.Module | None) -> str:
    """Return a line for each loop, each function without source and each recurrent layer."""
    loops = [loop for fusion in fusions for loop in fusion.loops.values()]
    loops.sort(key=_place)
    around = {own: loop.site for loop in loops if loop.fused_steps for own in loop.inner_loops}
    lines = [_loop(loop, around.get(_place(loop))) for loop in loops]
    for fusion in fusions:
        for code, cause in fusion.unread.items():
            place = f"{code.co_filename}:{code.co_firstlineno} in {code.co_qualname}"
            lines.append(f"plain  {place}: it runs as it was loaded, since {cause}")
    return "\n".join([*(lines or ["no loop has run"]), *_layers(model)])


def _place(loop: LoopRecord) -> tuple[str, int]:
    return loop.site.file, loop.site.line


def _loop(loop: LoopRecord, outer: Site | None) -> str:
    """Return a loop's line, given the fused loop whose steps have all of it in them."""
    site, steps = loop.site, loop.length
    if loop.counter is not None:  # with a test, its last turn has only found that the loop is over
        steps = max(ENDLESS - length_hint(loop.counter) - site.has_test, loop.fused_steps)
    parts = [] if steps is None else [counted(steps, "step")]
    if steps is not None and site.may_end and loop.counter is None:
        parts = [f"up to {parts[0]}"]
    if loop.fused_steps:
        verdict, detail = "fused", f"{loop.fused_steps:,} of them in kernels"
    elif outer:
        verdict, detail = "fused", f"within each step of the loop at {outer.file}:{outer.line}"
    else:
        verdict, detail = "plain", " ".join(loop.cause.split())
    return f"{verdict}  {site.file}:{site.line} in {site.function}: {', '.join([*parts, detail])}"


def _layers(model: nn.Module | None) -> Iterator[str]:
    for name, module in model.named_modules() if model is not None else ():
        kind = original_class(type_before_parametrizations(module))
        if layers.torch_class(kind):
            layer = f"layer  {name} ({kind.__name__})" if name else f"layer  {kind.__name__}"
            if has_kernels(module):
                yield f"{layer} has torchnerv's kernels"
            elif cause := layers.why_no_kernels(kind):
                yield f"{layer} runs as torch's, since {cause}"
