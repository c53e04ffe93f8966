"""Finds the loops whose features can be shared out among workers, as those of a gated cell can.

A worker then does the element-wise work of its own features, and the columns of each product that
feed them. It waits for the others only before a product, which reads all features.
"""

from torchnerv.compiler.ir.schedule import Phase, Schedule, accesses


def shared_width(schedule: Schedule, unit: int) -> int:
    """Return how many features a step has if only its products mix them, and else 0.

    Args:
        unit: A worker's features must be a multiple of this many.
    """
    segments, products = schedule.phases[Phase.LOOP], schedule.products(Phase.LOOP)
    nests = [nest for segment in segments for nest in segment.nests if nest.stores]
    if not (nests and products) or len(nests[0].sizes) != 1:
        return 0
    (width,), stores = nests[0].sizes, [store for nest in nests for store in nest.stores]
    changing = {*schedule.carries, *(p.result.array for p in products)}
    changing |= {store.target.array for store in stores}
    own = [a for a in (*accesses(stores), *(s.target for s in stores)) if a.array in changing]
    fits = (
        width % unit == 0
        and all((nest.sizes, nest.reduced) == ((width,), 0) for nest in nests)
        and not any(value.op == "at" for nest in nests for value in nest.values())
        and not any(
            value.op == "load" and value.args and value.attr.array in changing
            for nest in nests
            for value in nest.values()
        )
        and all(access.strides == (1,) and access.offset % width == 0 for access in own)
        and all(p.result.array.size == len(p.block.width) for p in products)
        and all(len(p.block.width) % width == 0 for p in products)
    )
    return width if fits else 0
