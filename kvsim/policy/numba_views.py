"""Teaches numba the views of `views.py` and a policy's `self`, so that one source runs in Python and compiled.

In compiled code each of them is a pair (bridge, number). The bridge is the way back into the cache: see `_hooks.pyx`.
The number is a node, a request, or the address of the policy's packed state. Reading a view's attribute compiles to
the same `Gateway.ask` that Python calls. Reading an attribute of `self` compiles to a load from the packed state.

numba extensions come in two halves: *typing* says what type an expression has, and *lowering* emits its LLVM code.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors, imputils, rewrites
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.ir import Block, FunctionIR
from numba.core.typing import Context, Signature, signature, templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from kvsim.policy._gateway import NO_VALUE, OptionalFloat, Question, ViewAttribute, ViewMethod, column_key
from kvsim.policy.state import Slot
from kvsim.policy.views import CacheView

_I64 = ir.IntType(64)
_F64 = ir.DoubleType()
_WORD_BYTES = 8
# The type of `Bridge.ask`: (bridge, question, target, a, b) -> answer.
_ASK = ir.FunctionType(_F64, [cgutils.voidptr_t, _I64, _I64, _F64, _F64])
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, OptionalFloat: types.Optional(types.float64)}


class ViewType(types.Type):
    """The numba type of a view, a policy or a helper object.

    For a view, `members` maps each name to a ViewAttribute or a ViewMethod. For the others, it maps each name to a
    Slot, the ViewType of a helper, a jitted method, or the class CacheView.
    """

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self.members = members
        super().__init__(name)


@register_model(ViewType)
class _ViewModel(models.StructModel):
    """The layout of a ViewType's values in memory."""

    def __init__(self, manager: DataModelManager, view: ViewType) -> None:
        super().__init__(manager, view, [("bridge", types.voidptr), ("number", types.int64)])


@cache
def type_of(python_type: type) -> types.Type:
    """Return the numba type for a view class, or for the scalar type of an answer."""
    if python_type in _SCALARS:
        return _SCALARS[python_type]
    members = {
        name: member for name, member in vars(python_type).items() if isinstance(member, ViewAttribute | ViewMethod)
    }
    if python_type is CacheView:
        members["all_leaves"] = numba.njit(CacheView.all_leaves, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return ViewType(python_type.__name__, members)


def _pair(context: BaseContext, builder: ir.IRBuilder, view: ViewType, bridge: ir.Value, number: ir.Value) -> ir.Value:
    """Emit a value of a ViewType."""
    return cgutils.make_anonymous_struct(builder, [bridge, number], context.get_value_type(view))


def maker(view: ViewType) -> Callable[..., object]:
    """Return a function that compiled code can call to make a view from (bridge, number)."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        bridge, number = arguments
        return _pair(context, builder, view, bridge, number)

    def make(
        typing_context: Context, bridge: types.Type, number: types.Type
    ) -> tuple[Signature, Callable[..., ir.Value]]:
        return view(types.voidptr, types.int64), lower

    return intrinsic(make)


def _ask(
    context: BaseContext,
    builder: ir.IRBuilder,
    view: ir.Value,
    question: int,
    result_type: type,
    arguments: Sequence[ir.Value],
) -> ir.Value:
    """Emit a call to `Bridge.ask` about a view, and convert the answer to `result_type`."""
    bridge = builder.extract_value(view, 0)
    target = builder.extract_value(view, 1)
    ask = builder.load(builder.bitcast(bridge, _ASK.as_pointer().as_pointer()))
    a, b, *_ = [*arguments, _F64(0), _F64(0)]
    answer = builder.call(ask, [bridge, _I64(question), target, a, b])
    is_nan = builder.fcmp_unordered("uno", answer, answer)
    with cgutils.if_unlikely(builder, is_nan):
        # The question raised a Python exception. This one only serves to leave the compiled code.
        context.call_conv.return_user_exc(builder, RuntimeError, ("the cache refused the question",))
    if result_type is OptionalFloat:
        optional = context.make_helper(builder, _SCALARS[result_type])
        optional.data = answer
        optional.valid = builder.fcmp_ordered("!=", answer, _F64(NO_VALUE))
        return optional._getvalue()
    if result_type in _SCALARS:
        return context.cast(builder, answer, types.float64, _SCALARS[result_type])
    return _pair(context, builder, type_of(result_type), bridge, builder.fptosi(answer, _I64))


def _slot_type(slot: Slot) -> types.Type:
    """Return the numba type of a number or an array in the packed state."""
    element = numba.from_dtype(slot.dtype)
    return types.Array(element, slot.dimensions, "C") if slot.dimensions else element


def _word_pointer(builder: ir.IRBuilder, state: ir.Value, index: int, value_type: ir.Type = _I64) -> ir.Value:
    """Emit a pointer to one word of the packed state."""
    address = builder.add(builder.extract_value(state, 1), _I64(_WORD_BYTES * index))
    return builder.inttoptr(address, value_type.as_pointer())


@templates.infer_getattr
class _Members(templates.AttributeTemplate):
    """Types the attributes and methods of every ViewType."""

    key = ViewType

    def generic_resolve(self, view: ViewType, name: str) -> types.Type | None:
        """Return the type of `view.name`, or None if there is no such member."""
        member = view.members.get(name)
        if member is None or isinstance(member, ViewType):
            return member
        if isinstance(member, Slot):
            return _slot_type(member)
        if isinstance(member, ViewAttribute):
            return type_of(member.result_type)
        if member is CacheView:
            return type_of(CacheView)

        class Method(templates.AbstractTemplate):
            key = (ViewType, name)
            prefer_literal = name == "column"

            def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
                """Return the signature of a call with these argument types, or None if they do not fit."""
                if not isinstance(member, ViewMethod):
                    call = types.Dispatcher(member).get_call_type(self.context, (view, *arguments), keywords)
                    return call.as_method()
                if keywords or len(arguments) != member.arity:
                    return None
                if member.question == Question.COLUMN:
                    if not isinstance(arguments[0], types.StringLiteral):
                        raise errors.TypingError('a column\'s name must be written out, as in column("priority")')
                    return signature(type_of(member.result_type), *arguments, recvr=view)
                return signature(type_of(member.result_type), *[types.float64] * member.arity, recvr=view)

        _lower_methods_named(name)
        return types.BoundFunction(Method, view)


@cache
def _lower_methods_named(name: str) -> None:
    """Register, once for each name, the code that calls a ViewType's method of that name."""

    def call(
        context: BaseContext, builder: ir.IRBuilder, call_signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        member = call_signature.args[0].members[name]
        if isinstance(member, ViewMethod):
            numbers = list(arguments[1:])
            if member.question == Question.COLUMN:
                numbers = [_F64(column_key(call_signature.args[1].literal_value))]
            return _ask(context, builder, arguments[0], member.question, member.result_type, numbers)
        function = context.get_function(types.Dispatcher(member), call_signature)
        context.add_linking_libs(getattr(function, "libs", ()))
        return function(builder, arguments)

    lower_builtin((ViewType, name), ViewType, types.VarArg(types.Any))(call)
    numba.core.registry.cpu_target.target_context.refresh()


@imputils.lower_getattr_generic(ViewType)
def _lower_getattr(context: BaseContext, builder: ir.IRBuilder, view: ViewType, value: ir.Value, name: str) -> ir.Value:
    """Emit the code that reads `view.name`."""
    member = view.members[name]
    if isinstance(member, ViewAttribute):
        # These are the view's own number, and are read so often that asking for them would show.
        if member.question in (Question.ID, Question.INDEX):
            return builder.extract_value(value, 1)
        return _ask(context, builder, value, member.question, member.result_type, [])
    if isinstance(member, ViewType):
        # A helper object lives in the same packed state as its owner.
        return value
    if member is CacheView:
        return _pair(context, builder, type_of(CacheView), builder.extract_value(value, 0), _I64(0))
    if member.dimensions:
        return _load_array(context, builder, value, member)
    value_type = _slot_type(member)
    pointer = _word_pointer(builder, value, member.word, context.get_data_type(value_type))
    return context.unpack_value(builder, value_type, pointer)


def _load_array(context: BaseContext, builder: ir.IRBuilder, state: ir.Value, slot: Slot) -> ir.Value:
    """Emit a contiguous array from the address and shape in the packed state."""
    array = context.make_array(_slot_type(slot))(context, builder)
    shape = [builder.load(_word_pointer(builder, state, slot.word + 1 + axis)) for axis in range(slot.dimensions)]
    strides = [_I64(slot.dtype.itemsize)]
    for extent in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], extent))
    data = builder.load(_word_pointer(builder, state, slot.word, array.data.type))
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@imputils.lower_setattr_generic(ViewType)
def _lower_setattr(
    context: BaseContext, builder: ir.IRBuilder, call_signature: Signature, arguments: Sequence[ir.Value], name: str
) -> None:
    """Emit the code that assigns to a leaf's note, or to a number of `self`."""
    view, given_type = call_signature.args
    target, value = arguments
    member = view.members[name]
    if isinstance(member, ViewAttribute) and member.setter >= 0:
        _ask(context, builder, target, member.setter, float, [context.cast(builder, value, given_type, types.float64)])
        return
    if not isinstance(member, Slot) or member.dimensions:
        raise errors.TypingError(f"{name} cannot be replaced; fill an array in place instead")
    value_type = _slot_type(member)
    pointer = _word_pointer(builder, target, member.word, context.get_data_type(value_type))
    context.pack_value(builder, value_type, context.cast(builder, value, given_type, value_type), pointer)


@rewrites.register_rewrite("after-inference")
class _RefuseRounding(rewrites.Rewrite):
    """Refuses to assign a float to an integer attribute, which numba would silently round and Python would not."""

    def match(
        self, function: FunctionIR, block: Block, types_of: Mapping[str, types.Type], calls: Mapping[object, Signature]
    ) -> bool:
        """Raise a TypingError at such an assignment. Otherwise return False, since nothing is ever rewritten."""
        for statement in block.find_insts(numba.core.ir.SetAttr):
            if not isinstance(types_of[statement.target.name], ViewType):
                continue
            attribute_type = calls[statement].args[1]
            given_type = types.unliteral(types_of[statement.value.name])
            is_exact = isinstance(given_type, types.Boolean | type(attribute_type) | types.IntEnumMember)
            if attribute_type != types.float64 and not is_exact:
                raise errors.TypingError(
                    f"{statement.attr} starts as {attribute_type} but is given {given_type}; start it as that type",
                    loc=statement.loc,
                )
        return False
