"""The rows that run tests."""

import os
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from . import machine
from .session import Outcome, Session

ONE_RANK = re.compile(r"CudaKernels\.|/1$")
REHEARSED_TESTS = 2
SKIPPED = 77
NO_TESTS = 5


def _ranks(one_rank: bool) -> str:
    return "one rank" if one_rank else "several ranks"


def _list_tests(output: str) -> list[str]:
    suites = re.findall(r"^(\S+\.)(?:  #.*)?\n((?:  .*\n)+)", output, re.MULTILINE)
    return [suite + line.split()[0] for suite, lines in suites for line in lines.splitlines()]


def suite(session: Session, one_rank: bool) -> None:
    """Each test is a process, so that one that hangs or crashes takes no other with it."""
    name = f"conformance and back-end tests, {_ranks(one_rank)}"
    listing = session.run(["bin/gpu_test", "--gtest_list_tests"], 30)
    if listing.status != 0:
        return session.fail(name, listing)
    tests = [t for t in _list_tests(listing.output) if bool(ONE_RANK.search(t)) == one_rank]
    if session.options.rehearse:
        tests = [test for test in tests if "Cuda" not in test][:REHEARSED_TESTS]
    if not tests:
        return session.skip(name, "GTEST_FILTER leaves none")

    def run(test: str) -> str:
        outcome = session.run(["bin/gpu_test", f"--gtest_filter={test}"])
        return "skipped" if outcome.status == SKIPPED else outcome.verdict

    with ThreadPoolExecutor(session.jobs) as pool:
        tally = Counter(pool.map(run, tests))
    result = f"{tally['ok']} of {len(tests)}; {tally['FAILED']} failed, {tally['skipped']} skipped"
    return session.row(name, result, next((v for v in ("FAILED", "UNFINISHED") if tally[v]), "ok"))


def shared_gpu(session: Session) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for different machines."""
    if session.gpus > 1:
        return session.skip("two ranks on one GPU", "each has its own")
    device = "host" if session.options.rehearse else "cuda"
    sweep = ["-b", "1K", "-e", "1M", "-f", 32, "-n", 5, "-w", 1, "-T", 30]

    def run(rank: int) -> Outcome:
        job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": f"gpu-{os.getpid()}"}
        own = {"RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": f"machine-{rank}"}
        return session.run(["bin/all_reduce_perf", "--device", device, *sweep], 40, job | own)

    with ThreadPoolExecutor(2) as pool:
        failed = [outcome for outcome in pool.map(run, (0, 1)) if outcome.status != 0]
    if failed:
        return session.fail("two ranks on one GPU", failed[0])
    return session.row("two ranks on one GPU", "all-reduce", "ok")


def sanitizer(session: Session) -> None:
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if session.options.rehearse or not program:
        session.skip("compute-sanitizer", "needs a GPU" if program else "not installed")
        return
    for tool in ("memcheck", "initcheck"):
        options = ["--target-processes", "all", "--error-exitcode", 1, "--report-api-errors", "no"]
        tests = ["bin/gpu_test", "--gtest_filter=CudaKernels.*"]
        run = session.run([program, "--tool", tool, *options, *tests], 120)
        if "Device not supported" in run.output:
            session.skip(f"compute-sanitizer {tool}", "device not supported")
        else:
            errors = re.findall(r"\d+ errors?$", run.output, re.MULTILINE) or [run.last_line]
            session.row(f"compute-sanitizer {tool}", errors[-1], run.verdict)


def pytorch(session: Session, one_rank: bool) -> None:
    name = f"PyTorch tests, {_ranks(one_rank)}"
    if machine.skip_without_pytorch(session, name, "pytest", "hypothesis"):
        return
    frameworks = ("transformers", "accelerate", "trl", "lightning")
    absent = machine.absent_modules(session, "huggingface_hub", "safetensors", *frameworks)
    patterns = ("tests/python/test_torch_*.py", "tests/python/test_integrations_*.py")
    files = []
    for file in (file for pattern in patterns for file in sorted(session.root.glob(pattern))):
        imports = re.findall(r"^(?:import|from) (\w+)", file.read_text(), re.MULTILINE)
        if lacking := set(imports) & set(absent):
            session.skip(file.name, f"no {min(lacking)}")
        else:
            files.append(file.relative_to(session.root))

    options: list[object] = ["-v", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-p", "gpu_check.pytest_choice"]
    options += ["--ranks=one" if one_rank else "--ranks=several"]
    if session.options.rehearse:
        options += [f"--last={REHEARSED_TESTS}"]
    if session.jobs > 1 and not machine.absent_modules(session, "xdist"):
        options += ["-n", session.jobs]
    variables = {"SHARDWIRE_TEST_GPUS": max(session.gpus, 1)}
    run = session.run([session.python, "-m", "pytest", *options, *files], variables=variables)
    if run.status == NO_TESTS:
        session.skip(name, "PYTEST_ADDOPTS leaves none")
        return
    # The lines of progress are there even if the time was up before the summary.
    progress = "\n".join(line for line in run.output.splitlines() if "%]" in line)
    tally = Counter(re.findall(r"\b(?:PASSED|FAILED|ERROR|SKIPPED)\b", progress))
    failed = tally["FAILED"] + tally["ERROR"]
    result = f"{tally['PASSED']} passed, {failed} failed, {tally['SKIPPED']} skipped"
    session.row(name, result, "FAILED" if failed else run.verdict)
