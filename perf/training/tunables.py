"""The settings of malloc that it reads only as a process starts."""

import argparse
import os
import sys

# glibc cuts an aligned block out of a larger one, and caches the scraps. They then keep the freed
# block from serving the same request again, so a heap that keeps its pages would grow and grow. The
# heaps of further threads would be unmapped whenever they are empty.
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.arena_max=1"


def restart_with_tunables() -> None:
    """On CPUs, unless the caller has chosen its own."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", nargs="?")
    if parser.parse_known_args()[0].device != "cuda" and "GLIBC_TUNABLES" not in os.environ:
        os.environ["GLIBC_TUNABLES"] = TUNABLES
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
