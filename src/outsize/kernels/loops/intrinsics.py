"""Everything that speaks LLVM, behind names that let a kernel read like its formula.

A vector holds one block of a row, as float32 or uint32, in as many registers as that takes: LLVM
handles one very long vector badly. Only portable instructions are used.
"""

import dataclasses
import itertools
import operator
import typing
from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from outsize.kernels.catalog import INT8, ITEM_BYTES

_LINE_BYTES = 64
_FLOAT, _HALF = ir.FloatType(), ir.HalfType()
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_STORED = {"float32": _FLOAT, "float16": _HALF, "bfloat16": _I16, "int32": _I32, INT8: _I8}


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function into its callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "boundscheck": False}
    return numba.njit(error_model="numpy", forceinline=True, **options)(function)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A matrix's rows, and the blocks of columns in which a kernel visits them."""

    dtype: str
    width: int
    lanes: int
    registers: int = 2

    @property
    def block(self) -> int:
        return min(self.width, self.lanes * self.registers)

    def of(self, dtype: str) -> "Layout":
        return dataclasses.replace(self, dtype=dtype)

    def for_sums(self) -> "Layout":
        """Take the widest blocks whose running sums stay in registers."""
        return dataclasses.replace(self, registers=12)


class _LayoutType(types.Dummy):  # type: ignore[misc]
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(repr(layout))


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, length: int, lanes: int, floating: bool) -> None:
        self.length, self.lanes, self.floating = length, lanes, floating
        element = _FLOAT if floating else _I32
        sizes = [min(lanes, length - start) for start in range(0, length, lanes)]
        self.struct = ir.LiteralStructType([ir.VectorType(element, size) for size in sizes])
        super().__init__(f"Vector({length}, {lanes}, {element})")

    def holding(self, floating: bool) -> "_Vector":
        return _Vector(self.length, self.lanes, floating)


extending.typeof_impl.register(Layout)(lambda value, _: _LayoutType(value))
extending.register_model(_LayoutType)(extending.models.OpaqueModel)
extending.register_model(_Vector)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, kind.struct)
)


def _block_type(layout: Layout) -> _Vector:
    return _Vector(layout.block, layout.lanes, layout.dtype != "int32")


def _constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _retyped(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _resize(builder: Any, vector: Any, count: int) -> Any:
    """Cut a register short, or pad it with zeros."""
    picks = [min(lane, vector.type.count) for lane in range(count)]
    zeros = ir.Constant(vector.type, None)
    return builder.shuffle_vector(vector, zeros, ir.Constant(ir.VectorType(_I32, count), picks))


def _registers(context: Any, builder: Any, value: Any, kind: Any, like: _Vector) -> list[Any]:
    """Unpack a vector, or broadcast a scalar to the shape and element type of `like`."""
    if isinstance(kind, _Vector):
        return list(cgutils.unpack_tuple(builder, value, len(kind.struct)))
    scalar = context.cast(builder, value, kind, types.float32 if like.floating else types.uint32)
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _I32(0))
    picks = (ir.VectorType(_I32, register.count)(None) for register in like.struct)
    return [builder.shuffle_vector(one, one, pick) for pick in picks]


def _call(builder: Any, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    signature = ir.FunctionType(kind, [kind] * len(operands))
    full_name = f"llvm.{name}.v{kind.count}f32"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), operands
    )


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Generate `emit(builder, *registers)` for each register of vector or scalar operands."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [kind for kind in signature.args if isinstance(kind, _Vector)]
        operands = [
            _registers(context, builder, value, kind, vectors[0])
            for value, kind in zip(values, signature.args, strict=True)
        ]
        results = [emit(builder, *registers) for registers in zip(*operands, strict=True)]
        return cgutils.make_anonymous_struct(builder, results)

    return generate


def _define_operator(function: Any, on_floats: str, on_integers: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, _Vector)), None)

    def emit(builder: Any, left: Any, right: Any) -> Any:
        name = on_floats if left.type.element == _FLOAT else on_integers
        return getattr(builder, name)(left, right)

    extending.type_callable(function)(lambda _: result)
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        extending.lower_builtin(function, *kinds)(_lanewise(emit))


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.xor, "", "xor")
_define_operator(operator.rshift, "", "lshr")


def _intrinsic(definition: Callable[..., Any]) -> Any:
    return extending.intrinsic(definition)


# Arithmetic


@_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can. `a` may be a scalar."""
    return b(a, b, c), _lanewise(lambda builder, *abc: _call(builder, "fmuladd", *abc))


@_intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return x(x), _lanewise(lambda builder, x: _call(builder, "sqrt", x))


@_intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where the floats `a < b`, and `otherwise` in the rest."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return then(a, b, then, otherwise), _lanewise(emit)


@_intrinsic
def reinterpret(_: Any, x: Any) -> Any:
    """The bits of floats, or the floats with these bits."""
    element = _I32 if x.floating else _FLOAT
    emit = _lanewise(lambda builder, x: builder.bitcast(x, _retyped(x, element)))
    return x.holding(not x.floating)(x), emit


@_intrinsic
def to_float(_: Any, x: Any) -> Any:
    """Convert integers below 2**31."""
    return x.holding(True)(x), _lanewise(lambda builder, x: builder.sitofp(x, _retyped(x, _FLOAT)))


@_intrinsic
def sum_lanes(_: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, *rest = (
            _resize(builder, r, x.lanes) for r in cgutils.unpack_tuple(builder, values[0])
        )
        for register in rest:
            total = builder.fadd(total, register)
        while (half := total.type.count // 2) > 0:
            picks = ir.VectorType(_I32, half)(list(range(half, 2 * half)))
            total = builder.fadd(
                _resize(builder, total, half), builder.shuffle_vector(total, total, picks)
            )
        return builder.extract_element(total, _I32(0))

    return types.float32(x), generate


@_intrinsic
def splat(_: Any, layout: Any, value: Any) -> Any:
    """One block with `value` in every lane."""
    block = _block_type(layout.layout)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        registers = _registers(context, builder, values[1], value, block)
        return cgutils.make_anonymous_struct(builder, registers)

    return block(layout, value), generate


@_intrinsic
def lane_numbers(_: Any, layout: Any) -> Any:
    """One block that holds the integers 0, 1, 2 and on."""
    block = _block_type(layout.layout.of("int32"))
    numbers = iter(range(block.length))
    value = block.struct(
        [kind([next(numbers) for _ in range(kind.count)]) for kind in block.struct]
    )
    return block(layout), lambda *_: value


# Rows


def _widen(builder: Any, stored: Any) -> Any:
    if stored.type.element == _HALF:
        return builder.fpext(stored, _retyped(stored, _FLOAT))
    if stored.type.element == _I8:
        return builder.sitofp(stored, _retyped(stored, _FLOAT))
    if stored.type.element == _I16:
        bits = builder.zext(stored, _retyped(stored, _I32))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), _retyped(bits, _FLOAT))
    return stored


def _narrow(builder: Any, value: Any, element: Any) -> Any:
    """Round to the nearest stored value, ties to even."""
    if element == _HALF:
        return builder.fptrunc(value, _retyped(value, _HALF))
    if element == _I16:  # LLVM's own bfloat16 conversion is a library call on most processors.
        bits = builder.bitcast(value, _retyped(value, _I32))
        odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
        rounded = builder.add(builder.add(bits, _constant(bits, 0x7FFF)), odd)
        is_nan = builder.fcmp_unordered("uno", value, value)
        rounded = builder.select(is_nan, _constant(bits, 0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, _constant(bits, 16)), _retyped(bits, _I16))
    return value


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _I8.as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # read, keep, data


class _Block:
    """Generates the accesses to one block of a row. The last block of a row may be short."""

    def __init__(self, builder: Any, layout: Layout, base: Any, column: Any) -> None:
        self.builder, self.layout, self.column = builder, layout, column
        self.is_scaled, self.start = layout.dtype == INT8, base
        self.item = 1 if self.is_scaled else ITEM_BYTES.get(layout.dtype, 4)
        self.row_bytes = layout.width * self.item + 4 * self.is_scaled
        self.base = builder.add(base, builder.mul(column, _I64(self.item)))

    def address(self, row: Any, start: int) -> Any:
        offset = self.builder.mul(row, _I64(self.row_bytes))
        return self.builder.add(self.builder.add(self.base, offset), _I64(start * self.item))

    def pointer(self, row: Any, start: int, count: int) -> Any:
        kind = ir.VectorType(_STORED[self.layout.dtype], count)
        return self.builder.inttoptr(self.address(row, start), kind.as_pointer())

    def scaled(self, row: Any, values: Any) -> Any:
        if not self.is_scaled:
            return values
        builder = self.builder
        end = builder.add(builder.mul(row, _I64(self.row_bytes)), _I64(self.layout.width))
        kind = ir.VectorType(_FLOAT, 1).as_pointer()
        one = builder.load(builder.inttoptr(builder.add(self.start, end), kind), align=1)
        return builder.fmul(values, builder.shuffle_vector(one, one, _retyped(values, _I32)(None)))

    def lengths(self) -> Iterator[int]:
        """Yield each length that the block may have, inside the branch for that length."""
        width, block = self.layout.width, self.layout.block
        if width % block == 0:
            yield block
            return
        is_whole = self.builder.icmp_signed("<=", self.column, _I64(width - block))
        with self.builder.if_else(is_whole) as (whole, short):
            with whole:
                yield block
            with short:
                yield width % block

    def spans(self, length: int) -> list[tuple[int, int]]:
        lanes = self.layout.lanes
        return [(start, min(lanes, length - start)) for start in range(0, length, lanes)]

    def load(self, row: Any, ahead: Any = None) -> Any:
        builder, struct = self.builder, _block_type(self.layout).struct
        result = cgutils.alloca_once(builder, struct)
        for length in self.lengths():
            registers = [kind(None) for kind in struct]
            for number, (start, count) in enumerate(self.spans(length)):
                if ahead is not None and start * self.item % _LINE_BYTES == 0:
                    _prefetch(builder, self.address(ahead, start))
                stored = builder.load(self.pointer(row, start, count), align=self.item)
                values = self.scaled(row, _widen(builder, stored))
                registers[number] = _resize(builder, values, registers[number].type.count)
            if ahead is not None and self.row_bytes % _LINE_BYTES:  # Such rows straddle lines.
                _prefetch(builder, self.address(ahead, length - 1 + 4 * self.is_scaled))
            builder.store(cgutils.make_anonymous_struct(builder, registers), result)
        return builder.load(result)

    def store(self, row: Any, vector: Any) -> None:
        builder = self.builder
        for length in self.lengths():
            for number, (start, count) in enumerate(self.spans(length)):
                value = _resize(builder, builder.extract_value(vector, number), count)
                stored = _narrow(builder, value, _STORED[self.layout.dtype])
                builder.store(stored, self.pointer(row, start, count), align=self.item)


@_intrinsic
def load(_: Any, layout: Any, base: Any, row: Any, column: Any) -> Any:
    """Read the block at `column`. Lanes past the end of the row are zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _Block(builder, layout.layout, values[1], values[3]).load(values[2])

    return _block_type(layout.layout)(layout, *[types.int64] * 3), generate


@_intrinsic
def stream(_: Any, layout: Any, base: Any, row: Any, column: Any, ahead: Any) -> Any:
    """`load`, while prefetching the same block of the row `ahead`, which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _Block(builder, layout.layout, values[1], values[3]).load(values[2], values[4])

    return _block_type(layout.layout)(layout, *[types.int64] * 4), generate


@_intrinsic
def store(_: Any, layout: Any, base: Any, row: Any, column: Any, value: Any) -> Any:
    """Write the block at `column`, rounded to the nearest value of the layout's dtype."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _Block(builder, layout.layout, values[1], values[3]).store(values[2], values[4])

    return types.void(layout, *[types.int64] * 3, value), generate


# Loops


@_intrinsic
def rolled(_: Any) -> Any:
    """Keep the loops around this from being unrolled, which bloats short ones to no gain."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.void(), generate


# Pointers


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, builder, __, values: _prefetch(builder, values[0])


@_intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    """A pointer as an integer, which is 0 for none."""
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], _I64)


@_intrinsic
def pointer_to(_: Any, element: Any, address: Any) -> Any:
    """View an address as an array of a NumPy scalar type."""
    kind = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(kind))

    return kind(element, types.int64), generate


@_intrinsic
def read_unaligned(_: Any, element: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(element.instance_type)
        return builder.load(builder.inttoptr(values[1], kind.as_pointer()), align=1)

    return element.instance_type(element, types.int64), generate


@_intrinsic
def bytes_between(_: Any, address: Any, low: Any, high: Any) -> Any:
    """A bit for each of the 64 bytes at an address, set if it is from `low` to `high`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(_I8, 64)
        data = builder.load(builder.inttoptr(values[0], kind.as_pointer()), align=1)
        ones = (
            builder.insert_element(kind(None), builder.trunc(v, _I8), _I32(0)) for v in values[1:]
        )
        lows, highs = (builder.shuffle_vector(v, v, _retyped(v, _I32)(None)) for v in ones)
        within = builder.icmp_unsigned("<=", builder.sub(data, lows), builder.sub(highs, lows))
        return builder.bitcast(within, _I64)

    return types.int64(*[types.int64] * 3), generate


@_intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""
    return types.int64(types.int64), lambda _, builder, __, v: builder.cttz(v[0], cgutils.false_bit)


@_intrinsic
def call_for_integer(_: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(_I32, []).as_pointer())
        return builder.sext(builder.call(function, []), _I64)

    return types.int64(types.int64), generate


@_intrinsic
def call_on_float(_: Any, address: Any, x: Any) -> Any:
    """Call the C function `float f(float)` at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.float32(types.int64, types.float32), generate


@_intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """The one float32 that has these bits."""
    return types.float32(types.int32), lambda _, builder, __, v: builder.bitcast(v[0], _FLOAT)


@_intrinsic
def call_with_words(_: Any, address: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Call the C function at an address that takes up to five integers or pointers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64] * 5)
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 6), generate


def _atomic(operation: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            operation, builder.gep(values[0], [values[1]]), values[2], "monotonic"
        )

    def define(_: Any, words: Any, place: Any, value: Any) -> Any:
        return types.int64(words, types.int64, types.int64), generate

    return _intrinsic(define)


atomic_add = _atomic("add")
atomic_or = _atomic("or")


def _record_type(field: Any) -> Any:
    if hasattr(field, "_fields"):
        members = [_record_type(member) for member in field.__annotations__.values()]
        return types.BaseTuple.from_types(members, field)
    plain = {int: types.int64, float: types.float32}.get(field)
    return plain or types.CPointer(getattr(types, typing.get_args(field)[1]))


def job_reader(job: Any) -> Any:
    """Make `read(words, place)`, which gives the job stored there. Floats become float32."""
    kind = _record_type(job)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = itertools.count()

        def read(field: Any) -> Any:
            if isinstance(field, types.BaseTuple):
                return context.make_tuple(builder, field, [read(member) for member in field])
            place = builder.add(values[1], _I64(next(numbers)))
            word = builder.load(builder.gep(values[0], [place]))
            if field == types.float32:
                return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), _FLOAT)
            if field == types.int64:
                return word
            return builder.inttoptr(word, context.get_value_type(field))

        return read(kind)

    return _intrinsic(lambda _, words, place: (kind(words, types.int64), generate))
