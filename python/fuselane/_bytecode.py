"""What a function's bytecode reads, and whether it does anything but compute."""

from __future__ import annotations

import dis
import functools
from types import CodeType

# Instructions that change or reach state beyond the function's own variables.
EFFECTS = {
    "STORE_GLOBAL": "assigns to a global",
    "DELETE_GLOBAL": "deletes a global",
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    "LOAD_NAME": "looks a name up at run time",
    "MATCH_CLASS": "matches on a class",
}
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Use:
    """How a value is used: the attributes that are read from it, and whether it is also used whole."""

    __slots__ = ("attributes", "is_bare")

    def __init__(self, is_bare: bool = False) -> None:
        self.attributes: dict[str, Use] = {}
        self.is_bare = is_bare

    def names(self) -> set[str]:
        """Every attribute name at any depth."""
        return set(self.attributes).union(*(use.names() for use in self.attributes.values()))


class Usage:
    """The uses of a function's globals, and of its parameters and closure, in its own and its nested code."""

    def __init__(self, code: CodeType) -> None:
        self.globals: dict[str, Use] = {}
        self.variables: dict[str, Use] = {}
        self.assigned: set[str] = set()
        # Attributes that are read from computed values.
        self.loose: set[str] = set()
        self.effect: str | None = None
        self.looks_up_names = False
        # It has an `is` whose right side is no constant.
        self.compares_identity = False
        self._scan(code, {*code.co_varnames, *code.co_cellvars, *code.co_freevars})
        if self.assigned & set(code.co_freevars):
            self.effect = "assigns to a variable of its closure"

    def _scan(self, code: CodeType, own: set[str]) -> None:
        """`own` holds the names that mean the outermost function's variables here."""
        cells = {*code.co_cellvars, *code.co_freevars}
        chain: Use | None = None
        previous = ""
        for instruction in dis.get_instructions(code):
            name, value = instruction.opname, instruction.argval
            self.compares_identity |= name == "IS_OP" and previous != "LOAD_CONST"
            previous = name
            if chain and (instruction.is_jump_target or name not in (*ATTRIBUTE_LOADS, "EXTENDED_ARG")):
                chain.is_bare, chain = True, None
            if name in ATTRIBUTE_LOADS:
                if chain:
                    chain = chain.attributes.setdefault(value, Use())
                else:
                    self.loose.add(value)
            elif name == "LOAD_GLOBAL":
                chain = self.globals.setdefault(value, Use())
            elif "FAST" in name or "DEREF" in name:
                # From Python 3.13 on, one instruction may name two variables.
                actions = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
                for action, variable in zip(actions, value if isinstance(value, tuple) else (value,), strict=True):
                    if chain:
                        chain.is_bare, chain = True, None
                    if variable in own and action != "LOAD":
                        self.assigned.add(variable)
                    elif variable in own and ("DEREF" in name or variable not in cells):
                        chain = self.variables.setdefault(variable, Use())
            elif name in EFFECTS:
                self.effect = EFFECTS[name]
                self.looks_up_names |= name in ("IMPORT_NAME", "LOAD_NAME")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._scan(constant, own & set(constant.co_freevars))


usage_of = functools.lru_cache(maxsize=4096)(Usage)


@functools.lru_cache(maxsize=4096)
def class_queries(code: CodeType) -> frozenset[int]:
    """The offsets at which the code calls `isinstance` or reads `__class__`."""
    instructions = list(dis.get_instructions(code))
    ends = [instruction.offset for instruction in instructions[1:]] + [len(code.co_code)]
    offsets: set[int] = set()
    for start, first in enumerate(instructions):
        if first.opname in ATTRIBUTE_LOADS and first.argval == "__class__":
            offsets.update(range(first.offset, ends[start]))
        elif first.opname.startswith("LOAD") and first.argval in ("isinstance", "__instancecheck__"):
            # The call is the instruction that leaves only its result on the stack.
            depth = int(first.opname in ATTRIBUTE_LOADS)
            for place, instruction in enumerate(instructions[start:], start):
                if instruction.opcode in dis.hasjrel:
                    break
                depth += dis.stack_effect(instruction.opcode, instruction.arg)
                if depth <= 1 and instruction.opname.startswith("CALL"):
                    is_split = instructions[place - 1].opname == "PRECALL"
                    offsets.update(range(instructions[place - is_split].offset, ends[place]))
                    break
    return frozenset(offsets)
