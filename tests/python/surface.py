"""Holds Python's public names against public_names.txt, with their parameters.

After a deliberate change, run the tests that call check() with SHARDWIRE_UPDATE_NAMES=1.
"""

import inspect
import os
import re
from pathlib import Path

import shardwire as sw

PACKAGE = Path(sw.__file__).parent
PINNED = Path(__file__).with_name("public_names.txt")


def public_modules():
    """The names of those that have `__all__`."""
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in PACKAGE.rglob("*.py")
        if re.search("^__all__", path.read_text(), re.MULTILINE)
    }


def members(name, value):
    """Yields a public name and its value, and then those inside it. A field's value is None."""
    yield name, value
    if inspect.ismodule(value):
        for member, inner in vars(value).items():
            own = getattr(inner, "__module__", None) == value.__name__ and member[0] != "_"
            if member in getattr(value, "__all__", [member] * own):
                yield from members(f"{name}.{member}", inner)
    for base in value.__mro__ if inspect.isclass(value) else ():
        if not base.__module__.startswith("shardwire"):
            continue
        for field in inspect.get_annotations(base):
            if field[0] != "_":
                yield f"{name}.{field}", None
        for member in vars(base):
            if not member.startswith("_") or (member == "__init__" and base is value):
                inner = getattr(value, member)
                if member != "__init__" or inner.__module__.startswith("shardwire"):
                    yield from members(f"{name}.{member}", getattr(inner, "__func__", inner))


def _line(name, value):
    if not inspect.isfunction(value):
        return name
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def _lacks_a_docstring(name, value):
    """A class's docstring covers its constructor and its fields."""
    kinds = (inspect.ismodule, inspect.isclass, inspect.isfunction)
    needs_one = isinstance(value, property) or any(kind(value) for kind in kinds)
    if not needs_one or name.endswith(".__init__"):
        return False
    return not value.__doc__ or value.__doc__.startswith(f"{name.rpartition('.')[2]}(")  # Made up.


def check_lines(lines, part):
    """`part` is a pattern for the start of the pinned lines that these must equal."""
    pinned = set(PINNED.read_text().splitlines())
    own = {line for line in pinned if re.match(part, line)}
    if os.environ.get("SHARDWIRE_UPDATE_NAMES"):
        PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned - own | lines)))
    else:
        assert lines == own


def check(roots, part):
    """`roots` has modules and classes by name."""
    found = [each for root in roots.items() for each in members(*root)]
    check_lines({_line(*each) for each in found}, part)
    assert [name for name, value in found if _lacks_a_docstring(name, value)] == []
