"""Teaches numba the views of `views.py`, and a policy's `self`, so that one source runs both ways.

Each is a pair (bridge, number): the way back into the engine, and a run, a request, or the address of the
policy's packed state. A view's attribute compiles to the same `Gateway.ask` that Python calls.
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

_I64, _F64, _POINTER = ir.IntType(64), ir.DoubleType(), cgutils.voidptr_t
_ASK = ir.FunctionType(_F64, [_POINTER, _I64, _I64, _F64, _F64])
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, OptionalFloat: types.Optional(types.float64)}


class ViewType(types.Type):
    """`members` maps a name to a ViewAttribute or a ViewMethod, or for `self` to a Slot, a helper or a method."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self.members = members
        super().__init__(name)


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: DataModelManager, view: ViewType) -> None:
        super().__init__(manager, view, [("bridge", types.voidptr), ("number", types.int64)])


@cache
def type_of(kind: type) -> types.Type:
    members = {name: member for name, member in vars(kind).items() if isinstance(member, ViewAttribute | ViewMethod)}
    if kind is CacheView:
        members["all_leaves"] = numba.njit(CacheView.all_leaves, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return _SCALARS.get(kind) or ViewType(kind.__name__, members)


def _pair(context: BaseContext, builder: ir.IRBuilder, view: ViewType, bridge: ir.Value, number: ir.Value) -> ir.Value:
    return cgutils.make_anonymous_struct(builder, [bridge, number], context.get_value_type(view))


def maker(view: ViewType) -> Callable[..., object]:
    """A compiled function from (bridge, number) to a view."""

    def make(
        typing_context: Context, bridge: types.Type, number: types.Type
    ) -> tuple[Signature, Callable[..., ir.Value]]:
        return view(types.voidptr, types.int64), lambda context, builder, _, parts: _pair(
            context, builder, view, *parts
        )

    return intrinsic(make)


def _ask(
    context: BaseContext, builder: ir.IRBuilder, view: ir.Value, what: int, kind: type, arguments: Sequence[ir.Value]
) -> ir.Value:
    bridge, number = builder.extract_value(view, 0), builder.extract_value(view, 1)
    function = builder.load(builder.bitcast(bridge, _ASK.as_pointer().as_pointer()))
    answer = builder.call(function, [bridge, _I64(what), number, *[*arguments, _F64(0), _F64(0)][:2]])
    with cgutils.if_unlikely(builder, builder.fcmp_unordered("uno", answer, answer)):
        context.call_conv.return_user_exc(builder, RuntimeError, ("the engine refused",))
    if kind is OptionalFloat:
        optional = context.make_helper(builder, _SCALARS[kind])
        optional.data, optional.valid = answer, builder.fcmp_ordered("!=", answer, _F64(NO_VALUE))
        return optional._getvalue()
    if kind in _SCALARS:
        return context.cast(builder, answer, types.float64, _SCALARS[kind])
    return _pair(context, builder, type_of(kind), bridge, builder.fptosi(answer, _I64))


def _slot_type(slot: Slot) -> types.Type:
    element = numba.from_dtype(slot.dtype)
    return types.Array(element, slot.dimensions, "C") if slot.dimensions else element


def _word(builder: ir.IRBuilder, state: ir.Value, index: int, kind: ir.Type = _I64) -> ir.Value:
    return builder.inttoptr(builder.add(builder.extract_value(state, 1), _I64(8 * index)), kind.as_pointer())


@templates.infer_getattr
class _Members(templates.AttributeTemplate):
    key = ViewType

    def generic_resolve(self, view: ViewType, name: str) -> types.Type | None:
        member = view.members.get(name)
        if member is None or isinstance(member, ViewType):
            return member
        if isinstance(member, Slot):
            return _slot_type(member)
        if isinstance(member, ViewAttribute) or member is CacheView:
            return type_of(getattr(member, "kind", member))

        class Method(templates.AbstractTemplate):
            key = (ViewType, name)
            prefer_literal = name == "column"

            def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
                if not isinstance(member, ViewMethod):
                    call = types.Dispatcher(member).get_call_type(self.context, (view, *arguments), keywords)
                    return call.as_method()
                if keywords or len(arguments) != member.arity:
                    return None
                if member.what == Question.COLUMN:
                    if not isinstance(arguments[0], types.StringLiteral):
                        raise errors.TypingError('a column\'s name must be written out, as in column("priority")')
                    return signature(type_of(member.kind), *arguments, recvr=view)
                return signature(type_of(member.kind), *[types.float64] * member.arity, recvr=view)

        _lower_methods_named(name)
        return types.BoundFunction(Method, view)


@cache
def _lower_methods_named(name: str) -> None:
    def call(
        context: BaseContext, builder: ir.IRBuilder, call_signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        member = call_signature.args[0].members[name]
        if isinstance(member, ViewMethod):
            numbers = list(arguments[1:])
            if member.what == Question.COLUMN:
                numbers = [_F64(column_key(call_signature.args[1].literal_value))]
            return _ask(context, builder, arguments[0], member.what, member.kind, numbers)
        function = context.get_function(types.Dispatcher(member), call_signature)
        context.add_linking_libs(getattr(function, "libs", ()))
        return function(builder, arguments)

    lower_builtin((ViewType, name), ViewType, types.VarArg(types.Any))(call)
    numba.core.registry.cpu_target.target_context.refresh()


@imputils.lower_getattr_generic(ViewType)
def _get(context: BaseContext, builder: ir.IRBuilder, view: ViewType, value: ir.Value, name: str) -> ir.Value:
    member = view.members[name]
    if isinstance(member, ViewAttribute):
        # These are the view's own number, and are read so often that asking for them would show.
        if member.what in (Question.ID, Question.INDEX):
            return builder.extract_value(value, 1)
        return _ask(context, builder, value, member.what, member.kind, [])
    if isinstance(member, ViewType):
        return value
    if member is CacheView:
        return _pair(context, builder, type_of(CacheView), builder.extract_value(value, 0), _I64(0))
    kind = _slot_type(member)
    if not member.dimensions:
        return context.unpack_value(builder, kind, _word(builder, value, member.word, context.get_data_type(kind)))
    array = context.make_array(kind)(context, builder)
    shape = [builder.load(_word(builder, value, member.word + 1 + axis)) for axis in range(member.dimensions)]
    strides = [_I64(member.dtype.itemsize)]
    for extent in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], extent))
    data = builder.load(_word(builder, value, member.word, array.data.type))
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@imputils.lower_setattr_generic(ViewType)
def _set(
    context: BaseContext, builder: ir.IRBuilder, call_signature: Signature, arguments: Sequence[ir.Value], name: str
) -> None:
    (view, given), (target, value) = call_signature.args, arguments
    member = view.members[name]
    if isinstance(member, ViewAttribute) and member.setter >= 0:
        _ask(context, builder, target, member.setter, float, [context.cast(builder, value, given, types.float64)])
        return
    if not isinstance(member, Slot) or member.dimensions:
        raise errors.TypingError(f"{name} cannot be replaced; fill an array in place instead")
    kind = _slot_type(member)
    pointer = _word(builder, target, member.word, context.get_data_type(kind))
    context.pack_value(builder, kind, context.cast(builder, value, given, kind), pointer)


@rewrites.register_rewrite("after-inference")
class _RefuseRounding(rewrites.Rewrite):
    """numba would silently round a float that is assigned to an integer attribute. Python would not."""

    def match(
        self, function: FunctionIR, block: Block, types_of: Mapping[str, types.Type], calls: Mapping[object, Signature]
    ) -> bool:
        for statement in block.find_insts(numba.core.ir.SetAttr):
            if isinstance(types_of[statement.target.name], ViewType):
                held, given = calls[statement].args[1], types.unliteral(types_of[statement.value.name])
                if held != types.float64 and not isinstance(given, types.Boolean | type(held) | types.IntEnumMember):
                    problem = f"{statement.attr} starts as {held} but is given {given}; start it as that type"
                    raise errors.TypingError(problem, loc=statement.loc)
        return False
