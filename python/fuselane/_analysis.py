"""Finds and guards all that a function can reach, so that a trace is reused only as long as none of it changes.

A function is *sealed* if all that it reaches is data, pure, or Python that is sealed in turn. Any other is *open*,
and is traced on every call. The arrays that a sealed function captures must reach it as proxies, like its arguments,
so each visit gives a maker for the value, or None if the original will do.
"""

from __future__ import annotations

import functools
import sys
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from . import _native
from ._bytecode import Use, usage_of
from ._guards import MISSING, Guards, Maker, Place
from ._libraries import NAMES
from ._purity import (
    is_array,
    is_constant,
    is_library_code,
    is_module,
    is_pure,
    is_vocabulary,
    may_hold_arrays,
    refuses_proxies,
    replaced_members,
    traceable_form,
    traced_factory,
)
from ._rebuilding import Makers, Surroundings, call_maker, function_maker, object_maker

MOST_FETCHES = 1000
MOST_DEPTH = 16
BARE = Use(is_bare=True)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CONTAINER_METHODS = ("__iter__", "__getitem__", "__len__", "__bool__", "__eq__", "__enter__")

# The objects among a call's arguments, by position or keyword.
Given = dict[int | str, Place]


def static_lookup(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


class Analysis(Guards):
    def __init__(self) -> None:
        super().__init__()
        self.open_because: str | None = None
        # It reaches something that may hold arrays which no fetch finds.
        self.is_blind = False
        # A callee that takes only real arrays, and one that does unless the function is rebuilt.
        self.refuser: str | None = None
        self.replaced_refuser: str | None = None
        # Callables that are used whole, and attributes that are read from unknown values, which could be those.
        self.passed_around: list[Any] = []
        self.loose: set[str] = set()
        self.visits = 0
        # An object that is used whole gets a stand-in, which `is` could tell from it.
        self.replaced_whole: str | None = None
        self.compares_identity = False
        self.under_way: list[FunctionType] = []
        self.recursive: set[FunctionType] = set()
        # What the call's own objects become, by position or keyword.
        self.replaced_arguments: dict[int | str, Maker] = {}

    def open(self, reason: str, is_blind: bool = True) -> None:
        self.open_because = self.open_because or reason
        self.is_blind |= is_blind

    def visit(self, place: Place, use: Use, name: str, given: Given | None = None) -> Maker | None:
        """Guards a value for these uses. `given` holds the objects that it is called with, if it is the callee."""
        value = place.value
        if value is MISSING or len(self.fetches) + self.visits > MOST_FETCHES:
            self.open(
                f"reads `{name}`, which is not defined" if value is MISSING else "reaches too many values",
                value is not MISSING,
            )
            return None
        if is_pure(value):
            self.pin(place)
            for key in (key for key in use.attributes if not is_vocabulary(getattr(value, key, None))):
                self.open(f"reads an attribute of `{name}`", is_blind=False)
                if refuses_proxies(getattr(value, key, None)):
                    self.refuser = f"{name}.{key}"
            if traceable := traceable_form(value):
                self.replaced_refuser = name
            if traceable := traceable or traced_factory(value):
                return Place(traceable).maker()
        elif (use.is_bare or "apply" in use.attributes) and refuses_proxies(value):
            self.pin(place)
            self.open(f"calls `{name}`, which takes only real arrays")
            self.refuser = name
        elif type(value) is ModuleType:
            return self.visit_members(self.pin(place), use, name)
        elif type(value) in (list, dict) or isinstance(value, tuple) or is_array(value) or is_constant(value):
            self.guard(place, "data")
            self.loose |= use.names()
            return None if is_constant(value) else place.maker()
        elif isinstance(value, FunctionType | MethodType | functools.partial | _native.Fused):
            self.passed_around.append(value)
            self.loose |= use.names()
            return self.visit_callable(self.pin(place), name, given)
        else:
            return self.visit_members(self.pin(place) if isinstance(value, type) else place, use, name, given)
        return None

    def visit_callable(self, place: Place, name: str, given: Given | None) -> Maker | None:
        value = place.value
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return self.visit_function(value.__func__, Place(value.__self__), given)
        if isinstance(value, _native.Fused):
            inner, rewrap = self.visit(Place(value.function), BARE, name, given), type(value)
            return inner and (lambda values: rewrap(inner(values), value.strict))  # type: ignore[call-arg]
        if isinstance(value, functools.partial):
            places = Place(value.func), self.fetch(place, "args", True), self.fetch(place, "keywords", True)
            function, arguments, keywords = (self.visit(part, BARE, name) or part.maker() for part in places)
            return lambda values: functools.partial(function(values), *arguments(values), **keywords(values))
        if isinstance(value, FunctionType):
            return self.visit_function(value, None, given)
        self.open(f"calls `{name}`, which may have effects")
        return None

    def visit_members(self, place: Place, use: Use, name: str, given: Given | None = None) -> Maker | None:
        makers = {key: self.visit_member(place, key, inner, f"{name}.{key}") for key, inner in use.attributes.items()}
        if use.is_bare:
            self.passed_around.append(place.value)
            self.is_blind |= type(place.value) is ModuleType and may_hold_arrays(place.value)
            if type(place.value) is not ModuleType:
                makers["__call__"] = self.visit_call(place, name, given)
            elif place.value.__name__ in NAMES:
                makers.update({key: Place(form).maker() for key, form in replaced_members(place.value).items()})
        if use.is_bare and any(makers.values()):
            self.replaced_whole = name
        return object_maker(place.maker(), makers)

    def visit_member(self, place: Place, key: str, use: Use, name: str, given: Given | None = None) -> Maker | None:
        value, cls = place.value, type(place.value)
        if cls is ModuleType:
            return self.visit(self.fetch(Place(vars(value)), key), use, name)
        member = static_lookup(value if isinstance(value, type) else cls, key)
        is_own = not isinstance(value, type) and key in getattr(value, "__dict__", ())
        if not isinstance(value, type) and isinstance(static_lookup(cls, "__getattribute__"), FunctionType):
            self.open(f"reads `{name}`, which runs code")
        elif isinstance(member, FunctionType | _native.Fused) and not is_own and not isinstance(value, type):
            if hasattr(value, "__dict__"):
                self.fetch(self.fetch(place, "__dict__", True), key)
            method = self.pin(self.fetch(Place(cls), key, True)).value
            while isinstance(method, _native.Fused):
                method = method.function
            self.loose |= use.names()
            return self.visit_function(method, place, given)
        elif member is MISSING and not is_own and is_module(value):
            # Going to the module's tables is much faster than its `__getattr__`.
            members = self.fetch(place, "__dict__", True)
            for table in ("_parameters", "_buffers", "_modules"):
                if key in members.value[table]:
                    return self.visit(self.fetch(self.fetch(members, table), key), use, name)
            self.open(f"reads `{name}`, which is not defined")
        elif isinstance(member, MemberDescriptorType | staticmethod) or (
            not hasattr(type(member), "__get__") and (is_own or member is not MISSING)
        ):
            return self.visit(self.fetch(place, key, True), use, name)
        else:
            self.open(f"reads `{name}`, which runs code", may_hold_arrays(value))
        return None

    def visit_call(self, place: Place, name: str, given: Given | None) -> Maker | None:
        """An object that is used whole can be guarded only if all that it offers is a call."""
        value, cls = place.value, type(place.value)
        call = static_lookup(cls, "__call__")
        if not isinstance(call, FunctionType) or any(
            static_lookup(cls, method) is not static_lookup(object, method) for method in CONTAINER_METHODS
        ):
            self.open(
                f"{'calls' if callable(value) else 'uses'} `{name}`, which may have effects", may_hold_arrays(value)
            )
            return None
        if not is_module(value):
            return self.visit_member(place, "__call__", BARE, name, given)
        machinery = sys.modules["torch.nn.modules.module"]
        members = self.fetch(place, "__dict__", True)
        tables = [self.fetch(members, table) for table in HOOKS]
        tables += [self.fetch(Place(vars(machinery)), f"_global{table}") for table in HOOKS]
        if call is not machinery.Module.__call__ or any(table.value for table in tables):
            self.open(f"calls `{name}`, which has hooks")
            return None
        for table in tables:
            self.guard(table, "empty")
        return self.visit_member(place, "forward", BARE, name, given)

    def visit_function(self, function: FunctionType, owner: Place | None, given: Given | None) -> Maker | None:
        """A maker for the function; bound to `owner`, if that is given."""
        name = function.__name__
        if function in self.under_way and not owner:
            self.recursive.add(function)
            return None
        if is_library_code(function) or self.under_way.count(function) > 1 or len(self.under_way) > MOST_DEPTH:
            self.open(f"calls `{name}`, which may have effects", may_hold_arrays(owner.value if owner else function))
            return None
        # Code that is reached along many paths would be visited once for each.
        self.visits += 1
        place = Place(function)
        code = self.pin(self.fetch(place, "__code__", True)).value
        usage = usage_of(code)
        if usage.effect:
            self.open(usage.effect, usage.looks_up_names)
        self.loose |= usage.loose
        self.compares_identity |= usage.compares_identity
        self.under_way.append(function)

        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        positional = parameters[bool(owner) : code.co_argcount]
        watched: set[str] = set(code.co_freevars)

        def visit_parameter(parameter: str | None, argument: Place) -> Maker | None:
            if parameter is None or parameter not in parameters or parameter in usage.assigned:
                return self.visit(argument, BARE, parameter or "an argument")
            watched.add(parameter)
            return self.visit(argument, usage.variables.get(parameter, Use()), parameter)

        self_maker = visit_parameter(parameters[0] if code.co_argcount else None, owner) if owner else None
        for key in list(given or ()):
            parameter = key if isinstance(key, str) else positional[key] if key < len(positional) else None
            if maker := visit_parameter(parameter, given.pop(key)):  # type: ignore[union-attr]
                self.replaced_arguments[key] = maker
        self.loose.update(*(use.names() for variable, use in usage.variables.items() if variable not in watched))

        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        contents = {key: self.fetch(Place(cell), "cell_contents", True) for key, cell in cells}
        surroundings = Surroundings(
            {key: self.visit_global(function, key, use) for key, use in usage.globals.items()},
            {key: self.visit(content, usage.variables.get(key, Use()), key) for key, content in contents.items()},
            self.visit_defaults(place, "__defaults__"),
            self.visit_defaults(place, "__kwdefaults__"),
        )
        self.under_way.pop()
        if not self_maker and not surroundings.has_makers():
            return None
        if function in self.recursive:
            self.open(f"calls `{name}`, which is recursive and captures arrays")
        return function_maker(function, surroundings, (self_maker or owner.maker()) if owner else None)

    def visit_global(self, function: Any, name: str, use: Use) -> Maker | None:
        place = self.fetch(Place(function.__globals__), name)
        if place.value is MISSING:
            place = self.fetch(Place(function.__builtins__), name)
        return self.visit(place, use, name)

    def visit_defaults(self, function: Place, kind: str) -> Makers:
        if not getattr(function.value, kind):
            return {}
        defaults = self.pin(self.fetch(function, kind, True))
        keys = list(defaults.value) if isinstance(defaults.value, dict) else range(len(defaults.value))
        # A tuple that is pinned keeps its constants.
        return {
            key: None
            if isinstance(key, int) and is_constant(defaults.value[key])
            else self.visit(self.fetch(defaults, key), BARE, "a default")
            for key in keys
        }

    def check_loose_attributes(self) -> None:
        """A loose attribute may be read from any object that is passed around."""
        checked: set[tuple[int, str]] = set()
        while pairs := [
            (value, name) for value in self.passed_around for name in self.loose if (id(value), name) not in checked
        ]:
            for value, name in pairs:
                checked.add((id(value), name))
                is_own = name in getattr(value, "__dict__", ())
                if is_own and type(value) is ModuleType:
                    maker = self.visit_member(Place(value), name, BARE, f"{value.__name__}.{name}")
                    is_watched = not maker or value.__name__ in NAMES
                else:
                    is_watched = not is_own and (is_vocabulary(name) or name not in dir(value))
                if not is_watched:
                    self.open(f"may read `{name}` from an object that it passes around")
        for name in self.loose:
            if name.startswith("_"):
                self.open(f"reads the attribute `{name}`")


def analyse(
    function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None, objects: list[int | str]
) -> tuple[Any, ...]:
    """The fetches; why the function is open; a callee that keeps it from being traced; whether it may reach
    arrays unseen; and what rebuilds the call."""
    analysis = Analysis()
    sources = {int: Place(arguments, "arguments"), str: Place(keywords, "keywords")}
    given: Given = {key: analysis.fetch(sources[type(key)], key) for key in objects}
    make_function = analysis.visit(Place(function), BARE, getattr(function, "__name__", "itself"), given)
    replaced = analysis.replaced_arguments
    for key, place in given.items():
        if maker := analysis.visit(place, BARE, "an argument"):
            replaced[key] = maker
    analysis.check_loose_attributes()
    if analysis.compares_identity and analysis.replaced_whole:
        analysis.open(f"may compare `{analysis.replaced_whole}` by `is`", is_blind=False)

    fetches = list(map(tuple, analysis.fetches))
    if analysis.open_because:
        return fetches, analysis.open_because, analysis.refuser or analysis.replaced_refuser, analysis.is_blind, None
    rebuild = call_maker(make_function or Place(function).maker(), replaced) if make_function or replaced else None
    return fetches, None, None, analysis.is_blind, rebuild


def has_parameter(function: Any, name: str) -> bool:
    """Whether the Python code behind a callable names this parameter."""
    for _ in range(16):
        code = getattr(function, "__code__", None)
        if code and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            return True
        call = static_lookup(type(function), "__call__")
        inner = function.forward if is_module(function) else call if isinstance(call, FunctionType) else None
        function = getattr(function, "__wrapped__", None) or getattr(function, "func", None) or inner
        if function is None:
            break
    return False
