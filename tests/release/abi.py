#!/usr/bin/env python3
"""Holds the binary interface against abi.txt: SONAME, functions, layouts and constants."""

import argparse
import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINNED = Path(__file__).with_name("abi.txt")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_headers() -> str:
    text = "".join(path.read_text() for path in sorted(ROOT.glob("include/shardwire/*.h")))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def one_line(declaration: str) -> str:
    return " ".join(declaration.split()).replace("( ", "(")


def list_layouts(headers: str, compiler: str) -> list[str]:
    """Asks the compiler for each constant, and each struct's size and offsets."""
    facts = [(f"{name} =", name) for name in re.findall(r"\b(SW_\w+) = ", headers)]
    facts += [(f"{name} =", name) for name in re.findall(r"#define (SW_\w+) \(", headers)]
    for body, name in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", headers, re.DOTALL):
        facts.append((f"{name}: size", f"sizeof({name})"))
        for field in filter(None, map(one_line, body.split(";"))):
            member = re.search(r"(?<=\(\*)\w+|\w+(?=(\[.*\])?$)", field)
            assert member, field
            facts.append((f"{name}: {field} at", f"offsetof({name}, {member[0]})"))
    prints = "".join(f'printf("{label} %ld\\n", (long){value});\n' for label, value in facts)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "abi.c"), Path(folder, "abi")
        includes = "#include <shardwire/shardwire.h>\n#include <stdio.h>\n"
        source.write_text(f"{includes}int main(void) {{\n{prints}}}\n")
        output_of(compiler, "-std=c99", "-I", ROOT / "include", source, "-o", program)
        return output_of(program).splitlines()


def describe(library: Path, compiler: str) -> list[str]:
    headers = read_headers()
    functions = [one_line(d) for d in re.findall(r"^SW_API (.*?);", headers, re.DOTALL | re.M)]
    declared = {re.findall(r"(\w+)\(", function)[0] for function in functions}
    symbols = output_of("nm", "--dynamic", "--defined-only", library)
    exported = set(re.findall(r"^\w+ [^A] (\w+)", symbols, re.MULTILINE))
    if declared != exported:
        sys.exit(
            f"declared but not exported: {sorted(declared - exported)}\n"
            f"exported but not declared: {sorted(exported - declared)}"
        )
    soname = re.findall(r"soname: \[(.*)\]", output_of("readelf", "--dynamic", library))
    typedefs = [one_line(d) for d in re.findall(r"^typedef [^{;]*(?=;)", headers, re.MULTILINE)]
    return [*soname, *functions, *typedefs, *list_layouts(headers, compiler)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=ROOT / "build/lib/libshardwire.so")
    parser.add_argument("--compiler", default="cc")
    parser.add_argument("--update", action="store_true", help="rewrite abi.txt")
    arguments = parser.parse_args()
    lines = describe(arguments.library, arguments.compiler)
    if arguments.update:
        PINNED.write_text("\n".join(lines) + "\n")
    pinned = PINNED.read_text().splitlines()
    if pinned != lines:
        print("\n".join(difflib.unified_diff(pinned, lines, "abi.txt", "this build", lineterm="")))
        sys.exit("The interface has changed. If it only grew, run tests/release/abi.py --update")


if __name__ == "__main__":
    main()
