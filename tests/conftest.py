"""What every test shares: a cache of its own, repeatable random cases and no telemetry."""

import os
import shutil
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Set on import rather than in a fixture, because test modules import the peers when collected.
_cache = tempfile.mkdtemp(prefix="tensorweld-tests-")
os.environ.update(
    TENSORWELD_CACHE_DIR=_cache,
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ.pop("TENSORWELD_FUSION_REPORT", None)

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")
# It would draw on the literals of whichever modules earlier tests have imported.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption("--exchange", help="a folder of files that other platforms have saved")
    parser.addoption("--windows", help="a command that starts Python under wine")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("It uses calls that only Linux is sure to have.")


def pytest_unconfigure():
    shutil.rmtree(_cache, ignore_errors=True)
