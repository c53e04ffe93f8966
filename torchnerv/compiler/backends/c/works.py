"""Divides a frame's schedule into the pieces of work that are written one after another."""

from collections.abc import Iterator, Mapping

from torchnerv.compiler.backends.c.binary import BinaryProduct, Packing, XorProduct
from torchnerv.compiler.backends.c.nests import NestWork
from torchnerv.compiler.backends.c.products import Product
from torchnerv.compiler.backends.c.rings import Ring
from torchnerv.compiler.backends.c.sorting import SortWork
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.ir.schedule import Nest, Schedule, Store
from torchnerv.compiler.ir.values import Value

Work = NestWork | SortWork | Product | Packing


def _is_in_place_already(store: Store, rings: Mapping[Value, Ring]) -> bool:
    """Whether a store copies a ring's carry to its line, or the line to the next carry."""
    target, element = store.target, store.element
    if target.array.op == "next":
        return any(carry.attr == target.array.attr for carry in rings)
    ring = rings.get(element.attr.array) if element.op == "load" and not element.args else None
    return ring is not None and target == element.attr._replace(
        array=ring.line, offset=ring.offset + element.attr.offset
    )


def _as_product(nest: Nest, store: Store, tables: Tables) -> Product | None:
    """Return a store as the best kind of product, unless it is as well left in its nest."""
    if (product := Product.find(nest, store, tables)) is None:
        return None
    if binary := BinaryProduct.of(product):
        return XorProduct.on_signs(binary) or binary
    return product if product.width > 1 else None


def works_of(schedule: Schedule, rings: Mapping[Value, Ring], tables: Tables) -> Iterator[Work]:
    packed: set[Packing] = set()
    for nest in schedule.nests():
        if nest.stores and nest.stores[0].how == "argsort":
            yield SortWork.of(nest)
            continue
        rest = []
        for store in nest.stores:
            if product := _as_product(nest, store, tables):
                if isinstance(product, XorProduct) and product.packing not in packed:
                    packed.add(product.packing)
                    yield product.packing
                yield product
            elif not _is_in_place_already(store, rings):
                rest.append(store)
        if rest:
            reduces = any(store.reduced for store in rest)
            yield NestWork.of(Nest(nest.sizes, nest.reduced if reduces else 0, rest), tables)
