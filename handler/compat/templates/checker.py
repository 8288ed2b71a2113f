"""Finds unknown names and wrong arguments in every branch, taken or not, without running any."""

from collections import ChainMap

from handler.compat.templates.function import Function, Text, check_argument
from handler.compat.templates.library import field_of, function_of, method_of
from handler.compat.templates.syntax import (
    Action,
    Block,
    Body,
    Call,
    Constant,
    Expression,
    Member,
    MistakeError,
    Variable,
)
from handler.compat.templates.values import Labels, Strings, Struct, fits, type_name

# A struct stands for its own type, and `object` for a type that only a run can tell.
Kind = type | Struct
Scope = ChainMap[str, Kind]


def check(body: Body, example: Struct) -> None:
    _body(body, ChainMap({".": example, "$": example}))


def _body(body: Body, scope: Scope) -> None:
    for part in body:
        if isinstance(part, Action):
            _bind(part, [_kind(part.value, scope)], scope)
        elif isinstance(part, Block):
            _block(part, scope.new_child())


def _block(block: Block, scope: Scope) -> None:
    kind = _kind(block.head.value, scope)
    kinds = _iterated(block, _type(kind)) if block.keyword == "range" else [kind]
    _bind(block.head, kinds, scope)
    _body(block.body, scope.new_child({} if block.keyword == "if" else {".": kinds[-1]}))
    _body(block.otherwise, scope.new_child())


def _iterated(block: Block, kind: type) -> list[Kind]:
    if kind is object:
        return [object, object]
    if issubclass(kind, list | dict):
        key = str if issubclass(kind, dict) else int
        return [key, str if kind in {Strings, Labels} else object]
    if fits(kind, int) and len(block.head.variables) < 2:
        return [int]
    raise MistakeError(block.head.value.at, f"cannot range over {type_name(kind)} in this way")


def _bind(action: Action, kinds: list[Kind], scope: Scope) -> None:
    for variable, kind in zip(reversed(action.variables), reversed(kinds), strict=False):
        if action.declares:
            scope[variable.name] = kind
        elif _kind(variable, scope) is not kind:
            next(each for each in scope.maps if variable.name in each)[variable.name] = object


def _kind(expression: Expression, scope: Scope) -> Kind:
    match expression:
        case Constant(value=value):
            return type(value)
        case Variable(at=at, name=name):
            if name not in scope:
                raise MistakeError(at, f"{name:.60} is not declared here")
            return scope[name]
        case Call():
            return _result(expression, function_of(expression), scope)
        case Member():
            return _member(expression, scope)


def _member(member: Member, scope: Scope) -> Kind:
    owner = _kind(member.owner, scope)
    if owner is object:
        for argument in member.arguments:
            _kind(argument, scope)
        return object
    if isinstance(owner, Struct):
        value = field_of(member, owner)
        kind: Kind = value if isinstance(value, Struct) else type(value)
    elif issubclass(owner, dict):
        kind = str if owner is Labels else object
    else:
        return _result(member, method_of(member, owner), scope)
    if member.arguments:
        raise MistakeError(member.at, f"{member.name:.60} is a field, and takes no arguments")
    return kind


def _result(call: Call | Member, function: Function, scope: Scope) -> Kind:
    at = call.at
    try:
        parameters = function.parameters(len(call.arguments))
        for parameter, argument in zip(parameters, call.arguments, strict=True):
            at = argument.at
            check_argument(parameter, _type(_kind(argument, scope)))
            if isinstance(parameter, Text) and isinstance(argument, Constant):
                parameter.check(str(argument.value))
    except ValueError as error:
        raise MistakeError(at, f"{call.name}: {error}") from None
    return function.gives


def _type(kind: Kind) -> type:
    return Struct if isinstance(kind, Struct) else kind
