"""Holds the ctypes declarations against include/shardwire, and pins Python's public names."""

import ast
import ctypes
import dataclasses
import graphlib
import inspect
import os
import re
import subprocess
from pathlib import Path

import pytest

import shardwire as sw
import surface
from shardwire import _abi, _library, cli, dsconfig

ROOT = Path(__file__).parents[2]
HEADERS = re.sub(
    r"/\*.*?\*/|^#define SW_API.*?$",
    "",
    "".join(path.read_text() for path in sorted(ROOT.glob("include/shardwire/*.h"))),
    flags=re.DOTALL | re.MULTILINE,
)
FUNCTIONS = re.findall(r"SW_API ([\w *]+?) ?(sw_\w+)\((.*?)\);", HEADERS, re.DOTALL)
STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\} \w+;", HEADERS, re.DOTALL))
CONSTANTS = {
    name: int(value) for name, value in re.findall(r"\bSW_(\w+) (?:= |\(|)(-?\d+)", HEADERS)
}
SCALARS = {
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "double": ctypes.c_double,
    **dict.fromkeys(re.findall(r"typedef int32_t (sw_\w+);", HEADERS), ctypes.c_int32),
    **dict.fromkeys(re.findall(r"typedef \w+ \(\*(\w+)\)", HEADERS), ctypes.c_void_p),
}


def declared(declaration):
    """The name and ctypes type of a parameter or field."""
    if function := re.search(r"\(\*(\w+)\)", declaration):
        return function[1], ctypes.c_void_p
    *_, base, name = re.findall(r"\w+", declaration)
    stars = declaration.count("*")
    kind = SCALARS.get(base) or (getattr(_abi, base) if base in STRUCTS else None)
    if kind is None or "volatile" in declaration:  # Text, a handle, or the caller's memory.
        kind, stars = ctypes.c_char_p if base == "char" else ctypes.c_void_p, stars - 1
    for _ in range(stars):
        kind = ctypes.POINTER(kind)
    return name, kind


def test_every_function_is_declared_with_its_parameters():
    assert len(FUNCTIONS) == HEADERS.count("SW_API")
    assert _abi.FUNCTIONS.keys() == {name for _, name, _ in FUNCTIONS}
    for result, name, parameters in FUNCTIONS:
        expected = [declared(each)[1] for each in parameters.split(",") if each != "void"]
        function = getattr(_library.lib, name)
        assert list(function.argtypes) == expected, name
        assert function.restype is declared(f"{result} result")[1], name


def test_every_function_is_used_by_a_binding():
    package = Path(sw.__file__).parent
    source = "".join(path.read_text() for path in package.glob("*.py") if path.name != "_abi.py")
    by_pattern = r".*_(destroy|counter|counter_key|init)|sw_optimizer_(partition|reducer)"
    unused = {name for name in _abi.FUNCTIONS if not re.fullmatch(by_pattern, name)}
    unused.remove("sw_status_name")  # Status has the names, also where no library can be loaded.
    unused -= set(re.findall(r"lib\.(\w+)", source))
    assert {
        name for name in unused if f'"{re.sub("sw_(group_)?", "", name)}"' not in source
    } == set()


def test_the_bindings_import_each_other_in_no_cycle():
    """Imports for type checkers count too."""
    package, imports = Path(sw.__file__).parent, {}
    for path in package.rglob("*.py"):
        imports[path] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                named = [source / alias.name for alias in node.names]
                modules = [each.with_suffix(".py") for each in (source, *named)]
                imports[path].update(filter(Path.exists, modules))
    assert package / "torch/_passes.py" in imports[package / "torch/_state.py"]
    graphlib.TopologicalSorter(imports).prepare()


def test_structs_have_the_compilers_layout(tmp_path):
    assertions = []
    for name, body in STRUCTS.items():
        struct = getattr(_abi, name)
        assert list(struct._fields_) == [declared(field) for field in body.split(";")[:-1]], name
        assertions.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            assertions.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
    source = tmp_path / "layout.c"
    checks = "".join(f'_Static_assert({each}, "{each}");\n' for each in assertions)
    source.write_text(f"#include <shardwire/shardwire.h>\n{checks}")
    compiler = [os.environ.get("CC", "cc"), "-fsyntax-only", f"-I{ROOT / 'include'}", source]
    subprocess.run(compiler, check=True, timeout=120)


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("", [name.removesuffix("fn") for name in _abi.DTYPES]),
        ("", _abi.OPS),
        ("", _abi.ALGORITHMS),
        ("DEVICE_", [name.replace("cpu", "host") for name in _abi.DEVICES]),
        ("TIER_", _abi.TIERS),
        ("PASS_", _abi.PASSES),
        ("SYNC_", _abi.SYNCS),
        ("STATE_", _abi.STATES),
        ("GRADIENTS_", _abi.GRADIENTS),
        ("UPDATE_", _abi.SCOPES),
    ],
)
def test_enums_have_the_headers_names_in_order(prefix, names):
    first = f"SW_{prefix}{names[0].upper()}"
    (body,) = [body for body in re.findall(r"enum \{(.*?)\}", HEADERS, re.S) if f"{first} " in body]
    expected = [(f"{prefix}{name.upper()}", str(code)) for code, name in enumerate(names)]
    assert re.findall(r"SW_(\w+) = (\d+)", body) == expected


def test_constants_and_statuses_have_the_headers_values():
    errors = {name[6:]: value for name, value in CONSTANTS.items() if name.startswith("ERROR_")}
    assert {status.name: status for status in sw.Status} == {"OK": 0, **errors}
    for status in list(sw.Status)[1:]:
        assert f"SW_ERROR_{status.name}" == _library.lib.sw_status_name(status).decode()
    assert [CONSTANTS[f"LOG_{level.upper()}"] for level in _abi.LOG_LEVELS] == [1, 2, 3]
    numbers = {name: value for name, value in vars(_abi).items() if type(value) is int}
    assert numbers == {name: CONSTANTS[name] for name in numbers}
    assert {"AUTO", "FROZEN", "UNIT_OUTER"} <= numbers.keys()


def test_records_have_their_structs_fields():
    apart = ("size", "memory", "gradient_memory", "all_slices", "slice")
    for record, struct in (
        (sw.OptimizerConfig, _abi.sw_optimizer_config),
        (sw.GroupSettings, _abi.sw_group_settings),
        (sw.MemoryPlan, _abi.sw_memory_plan),
        (sw.StepResult, _abi.sw_step_result),
        (sw.TensorInfo, _abi.sw_tensor_info),
    ):
        expected = [name for name, _ in struct._fields_ if name not in apart]
        assert [field.name for field in dataclasses.fields(record)] == expected


def test_the_package_has_the_librarys_version():
    project = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    headers = ".".join(str(CONSTANTS[f"VERSION_{part}"]) for part in ("MAJOR", "MINOR", "PATCH"))
    assert sw.__version__ == sw.version() == project[1] == headers


def test_public_names_stay_as_they_are_and_have_docstrings():
    """test_integrations_names.py does the same for the modules that import a framework."""
    import shardwire.torch as swt
    from shardwire.torch import deepspeed

    modules = {module.__name__: module for module in (sw, sw.checkpoint, dsconfig, swt)}
    accelerator = {"shardwire.torch.get_accelerator()": type(swt.get_accelerator())}
    surface.check(modules | accelerator, r"shardwire(?! |\.integrations)")

    assert all(getattr(swt, name) is getattr(deepspeed, name) for name in deepspeed.__all__)
    values = (value for root in modules.items() for _, value in surface.members(*root))
    reached = {value.__name__ for value in values if inspect.ismodule(value)}
    others = surface.public_modules() - reached - {deepspeed.__name__}
    assert {name for name in others if not name.startswith("shardwire.integrations.")} == set()


def test_commands_and_their_flags_stay_as_they_are():
    def flags(parser):
        for action in parser._actions:
            if isinstance(action.choices, dict):
                for command in action.choices.values():
                    yield from flags(command)
            else:
                yield f"{parser.prog} {' '.join(action.option_strings) or action.metavar}"

    surface.check_lines(set(flags(cli._parser())), "shardwire ")
