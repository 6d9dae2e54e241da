"""Write a kernel in Python that emits LLVM as it runs, several times faster than Numba compiles.

Arithmetic on a `Value` emits an instruction. `for at in steps(n)` and `with when(condition)` emit a
loop and a branch, while Python's own loops unroll. What changes in a loop is a `Variable`. Integers
and addresses have 64 bits, and a Python number takes the type of the other operand.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from outsize.kernels.jobs import LINE_WORDS

WORD, INT32, FLOAT, DOUBLE = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.DoubleType()
_BUILDER: contextvars.ContextVar[Any] = contextvars.ContextVar("builder")
_emit = _BUILDER.get


def vector_of(lanes: int, element: Any = FLOAT) -> Any:
    return ir.VectorType(element, lanes)


def _is_integer(kind: Any) -> bool:
    return isinstance(getattr(kind, "element", kind), ir.IntType)


def _raw(value: Any, kind: Any = WORD) -> Any:
    """A number becomes a constant of `kind`. A scalar fills all lanes of a vector."""
    if not isinstance(value, Value):
        return kind(value if _is_integer(kind) else float(value))
    raw = value.raw
    if isinstance(kind, ir.VectorType) and not isinstance(raw.type, ir.VectorType):
        one = _emit().insert_element(ir.VectorType(raw.type, 1)(None), raw, INT32(0))
        return _emit().shuffle_vector(one, one, ir.VectorType(INT32, kind.count)(None))
    return raw


def _alike(*values: Any) -> list[Any]:
    kinds = [value.kind for value in values if isinstance(value, Value)] or [WORD]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType))
    return [_raw(value, kind) for value in values]


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Any:
    def apply(*operands: Any) -> "Value":
        a, b = _alike(*operands)[:: -1 if swapped else 1]
        return Value(getattr(_emit(), on_integers if _is_integer(a.type) else on_floats)(a, b))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(*operands: Any) -> "Value":
        (a, b), builder = _alike(*operands), _emit()
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((builder.icmp_signed if _is_integer(a.type) else on_floats)(symbol, a, b))

    return apply


class Value:
    """An integer, a float, a condition, or a vector of these. A divisor must be positive."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.kind = raw, raw.type

    @property
    def raw(self) -> Any:
        return self._raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __and__, __or__, __rshift__ = map(_operator, ("and_", "or_", "ashr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __floordiv__(self, divisor: Any) -> Any:
        both = _alike(self, divisor)
        return Value(_emit().sdiv(*both)) + (Value(_emit().srem(*both)) >> 63)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs. Use when() or where().")


class Variable(Value):
    """Each use reads what it holds at that point."""

    def __init__(self, first: Any, kind: Any = WORD) -> None:
        self.kind = first.kind if isinstance(first, Value) else kind
        with _emit().goto_entry_block():
            self._place = _emit().alloca(self.kind)
        self.set(first)

    @property
    def raw(self) -> Any:
        return _emit().load(self._place)

    def set(self, value: Any) -> None:
        _emit().store(_raw(value, self.kind), self._place)

    def add(self, value: Any) -> None:
        self.set(self + value)

    def get(self) -> Any:
        return Value(self.raw)


# Arithmetic


def _intrinsic(name: str, kind: Any, *operands: Any) -> Any:
    module = _emit().module
    signature = ir.FunctionType(kind, [operand.type for operand in operands])
    function = module.globals.get(f"llvm.{name}") or ir.Function(module, signature, f"llvm.{name}")
    return Value(_emit().call(function, operands))


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""
    operands = _alike(a, b, c)
    return _intrinsic(f"fmuladd.{_suffix(operands[0].type)}", operands[0].type, *operands)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    return Value(_emit().select(condition.raw, *_alike(then, otherwise)))


def least(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def greatest(a: Any, b: Any) -> Any:
    """Of floats, `b` if either is NaN."""
    return where(a > b, a, b)


def pieces(size: Any, length: Any) -> Any:
    """How many of `length` cover `size`."""
    return (size + length - 1) // length


def is_within(at: Any, size: Any) -> Any:
    return Value(_emit().icmp_unsigned("<", *_alike(at, size)))


def filled(kind: Any, value: Any) -> Any:
    return Value(_raw(value, kind))


def to_int32(value: Any) -> Any:
    return Value(_emit().trunc(_raw(value), INT32))


def to_double(value: Any) -> Any:
    is_vector = isinstance(value.kind, ir.VectorType)
    kind = vector_of(value.kind.count, DOUBLE) if is_vector else DOUBLE
    return Value(_emit().fpext(value.raw, kind))


def numbered(lanes: int, first: Any) -> Any:
    """A vector of int32 that counts up from `first`."""
    return Value(vector_of(lanes, INT32)([*range(lanes)])) + to_int32(first)


def pick(first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Lanes of two vectors, which are numbered as one."""
    return Value(
        _emit().shuffle_vector(first.raw, second.raw, vector_of(len(lanes), INT32)([*lanes]))
    )


def sum_lanes(vector: Any) -> Any:
    while half := vector.kind.count // 2:
        vector = pick(vector, vector, range(half)) + pick(vector, vector, range(half, 2 * half))
    return Value(_emit().extract_element(vector.raw, INT32(0)))


def opaque(value: Any) -> Any:
    """The same integer. LLVM cannot tell, so it does not keep its multiples on the stack."""
    return Value(_emit().asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [_raw(value)], False))


# Memory


def _pointer(address: Any, kind: Any) -> Any:
    return _emit().inttoptr(_raw(address), kind.as_pointer())


def _element(kind: Any, address: Any, offset: Any) -> Any:
    place = _emit().gep(_pointer(address, ir.IntType(8)), [_raw(offset)])
    return _emit().bitcast(place, kind.as_pointer())


def load(kind: Any, address: Any, offset: Any = 0) -> Any:
    return Value(_emit().load(_element(kind, address, offset), align=4))


def word(address: Any, number: Any = 0) -> Any:
    return load(WORD, address, 8 * number)


def store(value: Any, address: Any, offset: Any = 0) -> None:
    raw = _raw(value)
    _emit().store(raw, _element(raw.type, address, offset), align=4)


def load_masked(address: Any, mask: Any) -> Any:
    """Floats, with zeros outside the mask."""
    kind = vector_of(mask.kind.count)
    operands = _pointer(address, kind), INT32(4), mask.raw, kind(None)
    return _intrinsic(f"masked.load.{_suffix(kind)}.p0", kind, *operands)


def store_masked(value: Any, address: Any, mask: Any) -> None:
    operands = value.raw, _pointer(address, value.kind), INT32(4), mask.raw
    _intrinsic(f"masked.store.{_suffix(value.kind)}.p0", ir.VoidType(), *operands)


def prefetch(address: Any, level: int = 1) -> None:
    """Into the cache of that level. The address need not exist."""
    operands = _pointer(address, ir.IntType(8)), INT32(0), INT32(4 - level), INT32(1)
    _intrinsic("prefetch.p0", ir.VoidType(), *operands)


def claim(counter: Any, count: Any = 1) -> Any:
    """Add to a word that threads share, and return what it held."""
    return Value(_emit().atomic_rmw("add", _pointer(counter, WORD), _raw(count), "monotonic"))


def call(address: Any, *words: Any) -> Any:
    """Call the C function at an address, which takes and returns integers or pointers."""
    function = _pointer(address, ir.FunctionType(WORD, [WORD] * len(words)))
    return Value(_emit().call(function, [*map(_raw, words)]))


def fence() -> None:
    """Emit no instruction, but one that LLVM moves no access to memory across."""
    _emit().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


# Control


@contextlib.contextmanager
def when(condition: Any) -> Iterator[None]:
    with _emit().if_then(condition.raw):
        yield


@contextlib.contextmanager
def either(condition: Any) -> Iterator[tuple[Any, Any]]:
    """Gives two contexts: for when it holds, and for when it does not."""
    with _emit().if_else(condition.raw) as branches:
        yield branches


def cases(number: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """Yield each choice inside the branch that is taken if `number` is its place."""
    builder = _emit()
    done = builder.append_basic_block()
    switch = builder.switch(number.raw, done)
    for place, choice in enumerate(choices):
        switch.add_case(WORD(place), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield choice
        builder.branch(done)
    builder.position_at_end(done)


@contextlib.contextmanager
def repeating(condition: Callable[[], Any]) -> Iterator[None]:
    builder = _emit()
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


def steps(stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Any]:
    at = Variable(start)
    with repeating(lambda: at < stop):
        yield at.get()
        at.add(step)


def claimed(counter: Any, total: Any) -> Iterator[Any]:
    """The numbers below `total` that this thread draws from a shared counter."""
    number = Variable(claim(counter))
    with repeating(lambda: number < total):
        yield number.get()
        number.set(claim(counter))


def share(count: Any, part: Any, parts: Any) -> Iterator[Any]:
    """The numbers below `count` that belong to one part."""
    size = pieces(count, parts)
    return steps(least(part * size + size, count), part * size)


def module_of(task: Callable[[Any, Any, Any], Any], job: Any) -> str:
    """Emit `kernel`, which runs `task(job, part, parts) -> flags` for a launch of one job."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD]), "kernel")
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _BUILDER.set(ir.IRBuilder(body))
    try:
        block = Value(function.args[0])
        record, numbers = block + 8 * LINE_WORDS * (1 + word(block, 1)), itertools.count(2)

        def read(kind: Any) -> Any:
            if hasattr(kind, "_fields"):
                return kind(*map(read, kind.__annotations__.values()))
            return word(record, next(numbers))

        for part in claimed(block + 8 * LINE_WORDS, parts := word(record)):
            if (flags := task(read(job), part, parts)) is not None:
                _emit().atomic_rmw("or", _pointer(record + 8, WORD), _raw(flags), "monotonic")
        _emit().ret_void()
    finally:
        _BUILDER.reset(token)
    return str(module)
