"""References, which pass a nested `NamedTuple` of arrays to a kernel as one pointer.

numba passes a tuple by value. It unboxes each array at every call from Python, and gives each function one parameter
for each pointer, length and stride, which makes calls and compilation slow. A `Reference` stores that native
representation once. A kernel reads it with the attribute syntax of the tuple, and can find it by its address.
"""

import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast, override

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate

from mar_gym.common.jit import non_allocating_kernel


class Reference[Target](bytearray):
    """The native representation of the tuple `target`, whose `address` is valid for as long as this object exists.

    All targets with the same `type_key` must have the same numba type, which is inferred only for the first of them.
    A kernel that receives a reference must be compiled without reference counting.
    """

    def __init__(self, target: Target, type_key: Hashable = None) -> None:
        self.target, self.type_key = target, type_key
        if numba.config.DISABLE_JIT:
            self.address = id(self)
            _uncompiled_references[self.address] = self
            return
        if (layout := _layouts.get((type(target), type_key))) is None:
            layout = _layouts[type(target), type_key] = _Layout.from_target(target)
        super().__init__(layout.byte_count)
        self.numba_type, self.address = layout.numba_type, layout.store(self, target)

    def __getattr__(self, name: str) -> Any:
        """Return the field `name` of `target`, for kernels that run uncompiled."""
        return getattr(self.target, name)

    @override
    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[Target, Hashable]]:
        return Reference, (self.target, self.type_key)


def dereference[Target](prototype: Target, address: int) -> Target:
    """In a kernel, return the reference at `address`, which must have the type of the reference `prototype`."""
    return cast(Target, _uncompiled_references[address])


class _ReferenceType(types.Type):  # type: ignore[misc]
    """The numba type of a pointer to a named tuple of the type `target`."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target})")

    @property
    def key(self) -> object:
        """The value by which numba compares and hashes this type."""
        return self.target

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        """A short name for symbols, which differs for each `target`."""
        return "Reference", (zlib.crc32(self.name.encode()),)

    def get_field_type(self, name: str) -> Any:
        """Return the type of the field `name`. A nested named tuple is a reference too."""
        field_type = self.target[self.target.fields.index(name)]
        return _ReferenceType(field_type) if isinstance(field_type, types.BaseNamedTuple) else field_type


class _Layout(NamedTuple):
    numba_type: _ReferenceType
    byte_count: int
    store: Callable[[object, object], int]

    @classmethod
    def from_target(cls, target: object) -> _Layout:
        context, numba_type = cpu_target.target_context, _ReferenceType(numba.typeof(target))
        store = cast(Any, _store_target).compile((numba_type, numba_type.target))
        return cls(numba_type, context.get_abi_sizeof(context.get_value_type(numba_type.target)), store)


_layouts: dict[tuple[type, Hashable], _Layout] = {}
_uncompiled_references = weakref.WeakValueDictionary[int, Reference[Any]]()

extending.register_model(_ReferenceType)(extending.models.OpaqueModel)
extending.typeof_impl.register(Reference)(lambda reference, _: reference.numba_type)


@extending.infer_getattr
class _ReferenceAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _ReferenceType

    def generic_resolve(self, reference_type: _ReferenceType, name: str) -> Any:
        return reference_type.get_field_type(name) if name in reference_type.target.fields else None


@extending.lower_getattr_generic(_ReferenceType)  # type: ignore[untyped-decorator]
def _emit_field_access(context: Any, builder: Any, reference_type: _ReferenceType, pointer: Any, name: str) -> Any:
    target, field_type = reference_type.target, reference_type.get_field_type(name)
    pointer = builder.bitcast(pointer, context.get_value_type(target).as_pointer())
    field_pointer = cgutils.gep_inbounds(builder, pointer, 0, target.fields.index(name))
    if isinstance(field_type, _ReferenceType):
        return builder.bitcast(field_pointer, cgutils.voidptr_t)
    return _emit_invariant_load(builder, field_pointer, context.get_value_type(field_type))


def _emit_invariant_load(builder: Any, pointer: Any, value_type: Any) -> Any:
    """Load each scalar at `pointer` as invariant, so that LLVM can move the loads out of loops that write to arrays."""
    if not isinstance(value_type, ir.Aggregate):
        value = builder.load(pointer)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value
    value = value_type(ir.Undefined)
    for index, element_type in enumerate(value_type.elements):
        element = _emit_invariant_load(builder, cgutils.gep_inbounds(builder, pointer, 0, index), element_type)
        value = builder.insert_value(value, element, index)
    return value


@extending.unbox(_ReferenceType)  # type: ignore[untyped-decorator]
def _emit_unboxing(reference_type: _ReferenceType, reference: Any, unboxer: Any) -> Any:
    function_type = ir.FunctionType(cgutils.voidptr_t, [reference.type])
    get_bytes = cgutils.get_or_insert_function(unboxer.builder.module, function_type, "PyByteArray_AsString")
    return extending.NativeValue(unboxer.builder.call(get_bytes, [reference]))


@extending.intrinsic  # type: ignore[untyped-decorator]
def _emit_dereference(typing_context: Any, prototype: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], cgutils.voidptr_t)

    return prototype(prototype, types.int64), generate_code


@extending.intrinsic  # type: ignore[untyped-decorator]
def _emit_store(typing_context: Any, reference: Any, target: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, value = arguments
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()))
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(reference, target), generate_code


extending.overload(dereference, inline="always")(
    lambda prototype, address: lambda prototype, address: _emit_dereference(prototype, address)
)


@non_allocating_kernel
def _store_target(reference: object, target: object) -> Any:
    return _emit_store(reference, target)
