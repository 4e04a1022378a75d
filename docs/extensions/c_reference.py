"""Runs Doxygen on the public headers, and offers all that they declare as `{{ c_reference }}`."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from sphinx.application import Sphinx
from sphinx.config import Config

HEADERS = Path(__file__).parents[2] / "include/shardwire"
DOXYFILE = """
INPUT = include
QUIET = YES
WARN_AS_ERROR = YES
EXTRACT_ALL = YES
OPTIMIZE_OUTPUT_FOR_C = YES
TYPEDEF_HIDES_STRUCT = YES
MACRO_EXPANSION = YES
PREDEFINED = SW_API= SW_BEGIN_DECLS= SW_END_DECLS=
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
"""


def for_doxygen(header: str) -> str:
    """The first comment describes the file, and constants take the name of their integer type."""
    header = header.replace("/**", "/** @file\n *", 1)
    header = re.sub(r"^#define (SHARDWIRE_\w+_H|SW_API|SW_\w+_DECLS)\b.*", "", header, flags=re.M)
    return re.sub(r"^typedef int32_t (\w+);\nenum {", r"enum \1 {", header, flags=re.M)


def declarations(xml: Path, header: str) -> Iterator[tuple[int, str, str]]:
    """The line, kind and name of each."""
    file = ElementTree.parse(xml / f"{header.replace('_', '__').replace('.', '_8')}.xml")
    structs = [
        ElementTree.parse(xml / f"{each.get('refid')}.xml") for each in file.iter("innerclass")
    ]
    for node in [*file.iter("memberdef"), *(struct.getroot()[0] for struct in structs)]:
        line = int(node.findall("location")[0].attrib["line"])
        name = node.findtext("name") or node.findtext("compoundname") or "@"
        if name.startswith("@"):  # An enumeration with no name.
            for value in node.iter("enumvalue"):
                yield line, "enumvalue", str(value.findtext("name"))
        else:
            yield line, node.attrib["kind"], name


def section(xml: Path, header: str) -> Iterator[str]:
    yield f"## {header}"
    yield f"```{{doxygenfile}} {header}\n:sections: detaileddescription\n```"
    for _, kind, name in sorted(declarations(xml, header), key=lambda each: each[0]):
        members = ":members:\n:undoc-members:\n" if kind == "struct" else ""
        yield f"```{{doxygen{kind}}} {name}\n{members}```"


def generate(app: Sphinx, config: Config) -> None:
    work = app.doctreedir / "doxygen"
    shutil.rmtree(work, ignore_errors=True)
    (work / "include").mkdir(parents=True)
    headers = sorted(path.name for path in HEADERS.glob("*.h") if path.name != "shardwire.h")
    for header in headers:
        (work / "include" / header).write_text(for_doxygen((HEADERS / header).read_text()))
    subprocess.run(["doxygen", "-"], input=DOXYFILE, text=True, cwd=work, check=True)

    config.breathe_projects = {"shardwire": str(work / "xml")}
    config.breathe_default_project = "shardwire"
    config.breathe_domain_by_extension = {"h": "c"}
    config.breathe_show_define_initializer = True
    config.breathe_show_enumvalue_initializer = True
    config.breathe_show_include = False
    headers.sort(key=lambda header: header != "types.h")  # It has the rules for all the others.
    blocks = [block for header in headers for block in section(work / "xml", header)]
    config.myst_substitutions["c_reference"] = "\n\n".join(blocks)


def setup(app: Sphinx) -> None:
    app.connect("config-inited", generate)
