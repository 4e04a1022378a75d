import gc
import os

import pytest
from hypothesis import settings

import machines

# What the tests import lasts, and searching it for garbage takes a third of the time to import it.
gc.disable()

# Ranks are forked, and an OpenMP pool that the parent had started would hang in them.
os.environ["OMP_NUM_THREADS"] = "1"
# Libraries ask whether there is a GPU as they are imported, which must not start CUDA either.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["HWLOC_PLUGINS_PATH"] = ""  # Every rank would load those for X11, OpenCL and XML.
for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"):
    os.environ[name] = "lo"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("ranks", "surface")

if os.environ.get("SHARDWIRE_TEST_DEVICE") == "like-a-gpu":
    import like_a_gpu

    like_a_gpu.install()


@pytest.fixture
def hosts():
    try:
        with machines.make(2) as made:
            yield made
    except machines.UnavailableError as error:
        pytest.skip(str(error))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
