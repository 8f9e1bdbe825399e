import os

import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, when it is first imported

os.environ["DUPLEX_TURN_MODEL"] = "none"  # or each server would try to download it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Hypothesis also draws literals from every module imported so far, so its examples would depend on the tests' order.
providers._get_local_constants = lambda: providers._local_constants


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"In CI only GPU tests may skip: {report.longrepr}"
    return report
