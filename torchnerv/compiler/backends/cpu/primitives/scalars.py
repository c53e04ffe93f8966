"""Integers, conditions and loops of a kernel, as Python objects that write LLVM IR when used.

The Python code runs once, while the kernel is written. So Python's own `for` and `if` unroll and
specialise, and `loop` and `when` become the kernel's loops and branches:

    for i in loop(size):            # the body is written once
        with when(i % 2 == 0):
            total.value += i
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar

from llvmlite import ir

I8, I32, I64, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.VoidType()


class Builder(ir.IRBuilder):
    """Writes one function, and keeps the arithmetic of its addresses out of its inner loops."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self._first = block
        self._begun: dict[ir.Block, int] = {block: 0}
        self._written: dict[tuple[Any, ...], ir.Value] = {}

    def position_at_end(self, block: ir.Block) -> None:
        self._begun.setdefault(block, len(self._begun))
        super().position_at_end(block)

    def hoisted(self, instruction: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """Write an instruction only once, in the block that makes the later of its operands."""
        key = instruction, *(getattr(x, "constant", x) for x in (a, b))
        if key not in self._written:
            made = [x.parent for x in (a, b) if isinstance(x, ir.Instruction)]
            with self.goto_block(max(made or [self._first], key=self._begun.__getitem__)):
                self._written[key] = getattr(self, instruction)(a, b)
        return self._written[key]

    def linear(self, terms: Mapping[ir.Value, int], constant: int) -> ir.Value:
        """Write a sum of values times their factors, each addition as early as it can be done."""
        total = None
        for term in sorted(terms, key=lambda term: self._begun[term.parent]):
            if terms[term] != 1:
                term = self.hoisted("mul", term, I64(terms[term]))
            total = term if total is None else self.hoisted("add", total, term)
        if total is None:
            return I64(constant)
        return self.hoisted("add", total, I64(constant)) if constant else total


_BUILDER: ContextVar[Builder] = ContextVar("builder")
builder = _BUILDER.get
"""Return llvmlite's builder of the function that is being written."""


class Symbolic:
    """A value that is known only when the kernel runs."""

    value: Any

    def like(self, value: ir.Value) -> Any:
        """Return another value of the same kind."""
        return type(self)(value)  # type: ignore[call-arg]

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while the kernel is written: use `when`")


class Bool(Symbolic):
    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __and__(self, other: "Bool") -> "Bool":
        return Bool(builder().and_(self.value, other.value))

    def __or__(self, other: "Bool") -> "Bool":
        return Bool(builder().or_(self.value, other.value))

    def __invert__(self) -> "Bool":
        return Bool(builder().not_(self.value))


Integer: TypeAlias = "Int | int"


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[["Int", Integer], "Int"]:
    def method(self: "Int", other: Integer) -> "Int":
        a, b = (Int(other), self) if swapped else (self, Int(other))
        if instruction in ("sdiv", "srem"):  # a branch may be what keeps the divisor from 0
            return Int(getattr(builder(), instruction)(a.value, b.value))
        return Int(builder().hoisted(instruction, a.value, b.value))

    return method


def _comparison(predicate: str) -> Any:
    return lambda a, b: Bool(builder().icmp_signed(predicate, a.value, Int(b).value))


class Int(Symbolic):
    """An int64, which may be an address. `//` and `%` round towards zero, as in C.

    It is kept as a constant plus values times their factors, and written only when it is used.

    Attributes:
        stride: For the index of a vector's elements, how much it rises from lane to lane.
    """

    def __init__(self, value: "Int | int | ir.Value", stride: int = 0) -> None:
        self.stride, self._terms, self._constant = stride, dict[ir.Value, int](), 0
        if isinstance(value, Int):
            self._terms, self._constant = value._terms, value._constant
        elif isinstance(value, int | ir.Constant):
            self._constant = int(getattr(value, "constant", value))
        else:
            self._terms = {value: 1}

    @property
    def value(self) -> ir.Value:
        return builder().linear(self._terms, self._constant)

    __floordiv__, __rfloordiv__ = _arithmetic("sdiv"), _arithmetic("sdiv", swapped=True)
    __mod__, __and__, __or__ = _arithmetic("srem"), _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __add__(self, other: Integer) -> "Int":
        other = other if isinstance(other, Int) else Int(other)
        total = Int(self._constant + other._constant, self.stride + other.stride)
        total._terms = self._terms | {
            term: self._terms.get(term, 0) + factor for term, factor in other._terms.items()
        }
        return total

    def __mul__(self, other: Integer) -> "Int":
        if isinstance(other, Int):
            if not other._terms:
                return self * other._constant
            if not self._terms:
                return other * self._constant
            return Int(builder().hoisted("mul", self.value, other.value))
        scaled = Int(self._constant * other, self.stride * other)
        scaled._terms = {term: factor * other for term, factor in self._terms.items()}
        return scaled

    def __sub__(self, other: Integer) -> "Int":
        return self + -other

    def __rsub__(self, other: int) -> "Int":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __divmod__(self, other: Integer) -> tuple["Int", "Int"]:
        return self // other, self % other

    def pointer(self, kind: ir.Type = I8) -> ir.Value:
        address = builder().linear(self._terms, 0)
        if self._constant:  # an access adds that for free, so it is not worth a register
            address = builder().add(address, I64(self._constant))
        return builder().inttoptr(address, kind.as_pointer())

    def word(self, index: Integer) -> "Int":
        """Return an int64 of the array at this address, which never changes while a kernel runs."""
        value = builder().load((self + index * 8).pointer(I64))
        value.set_metadata("invariant.load", builder().module.add_metadata([]))
        return Int(value)


def select(condition: Bool, a: Integer, b: Integer) -> Int:
    return Int(builder().select(condition.value, Int(a).value, Int(b).value))


def smaller(a: Integer, b: Integer) -> Int:
    return select(Int(a) < b, a, b)


def larger(a: Integer, b: Integer) -> Int:
    return select(Int(a) > b, a, b)


def when(condition: Bool, likely: bool | None = None) -> AbstractContextManager[Any]:
    """Return a context for code that runs only if the condition holds."""
    return builder().if_then(condition.value, likely)


def either(condition: Bool, likely: bool | None = None) -> AbstractContextManager[Any]:
    """Return a context that gives two more, for the code that runs if it holds and if not."""
    return builder().if_else(condition.value, likely)


def opaque(number: Int) -> Int:
    """Return the same number, but hide from LLVM that it rises evenly in a loop.

    LLVM would give each address a counter of its own. That search takes longer than all the rest
    of a compile, and the counters then do not fit in the registers.
    """
    return Int(builder().asm(ir.FunctionType(I64, [I64]), "", "=r,0", [number.value], False))


def loop(start: Integer, stop: "Integer | None" = None, step: Integer = 1) -> Iterator[Int]:
    """Yield the counter of a loop, once. The arguments are those of `range`, with a step over 0."""
    first, stop = (Int(0), start) if stop is None else (Int(start), stop)
    writer = builder()
    before, initial = writer.block, first.value
    body, done = map(writer.append_basic_block, ("body", "done"))
    writer.cbranch((first < stop).value, body, done)
    writer.position_at_end(body)
    counter = writer.phi(I64)
    counter.add_incoming(initial, before)
    yield Int(counter)
    following = opaque(Int(counter) + step)
    counter.add_incoming(following.value, writer.block)
    writer.cbranch((following < stop).value, body, done)
    writer.position_at_end(done)


def while_loop(condition: Callable[[], Bool]) -> Iterator[None]:
    """Yield once, while the body of a loop is written that runs as long as the condition holds."""
    writer = builder()
    check, body, done = map(writer.append_basic_block, ("check", "body", "done"))
    writer.branch(check)
    writer.position_at_end(check)
    writer.cbranch(condition().value, body, done)
    writer.position_at_end(body)
    yield
    writer.branch(check)
    writer.position_at_end(done)


def cases(number: Int, count: int) -> Iterator[int]:
    """Yield each value under `count` that a number may have, while the code for it is written."""
    writer = builder()
    done = writer.append_basic_block("done")
    choice = writer.switch(number.value, done)
    for case in range(count):
        choice.add_case(I64(case), block := writer.append_basic_block("case"))
        writer.position_at_end(block)
        yield case
        writer.branch(done)
    writer.position_at_end(done)


def stack_slot(kind: ir.Type, count: int = 1) -> ir.Value:
    """Return a pointer to memory on the stack, which is set aside when the function starts."""
    with builder().goto_entry_block():
        return builder().alloca(kind, count)


Kind = TypeVar("Kind", bound=Symbolic)


class Variable(Generic[Kind]):
    """Holds an `Int`, a `Bool` or a `Vector` that changes within a loop or a branch."""

    def __init__(self, initial: Kind) -> None:
        self._like, self._slot = initial.like, stack_slot(initial.value.type)
        self.value = initial

    @property
    def value(self) -> Kind:
        return self._like(builder().load(self._slot))

    @value.setter
    def value(self, new: Kind) -> None:
        builder().store(new.value, self._slot)


def call(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    module = builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder().call(module.globals[name], args)


def prefetch(address: Int, locality: int = 3) -> None:
    """Fetch a cache line for reading: into the first-level cache, or with 2 into the second."""
    call("llvm.prefetch.p0", VOID, address.pointer(), I32(0), I32(locality), I32(1))


def clear_bytes(address: Int, size: Integer) -> None:
    call("llvm.memset.p0.i64", VOID, address.pointer(), I8(0), Int(size).value, ir.IntType(1)(0))


def copy_bytes(target: Int, source: Int, size: Integer) -> None:
    pointers = target.pointer(), source.pointer()
    call("llvm.memcpy.p0.p0.i64", VOID, *pointers, Int(size).value, ir.IntType(1)(0))


def write_function(module: ir.Module, name: str, emit: Callable[[Int], None]) -> None:
    """Add a function that takes the address of some int64 words. `emit` writes its body."""
    function = ir.Function(module, ir.FunctionType(VOID, [I64.as_pointer()]), name)
    function.attributes.add("nounwind")
    entry, body = map(function.append_basic_block, ("entry", "start"))
    ir.IRBuilder(entry).branch(body)
    token = _BUILDER.set(writer := Builder(body))
    try:
        emit(Int(writer.ptrtoint(function.args[0], I64)))
        writer.ret_void()
    finally:
        _BUILDER.reset(token)
