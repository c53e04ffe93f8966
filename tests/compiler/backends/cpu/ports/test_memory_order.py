"""Threads meet in a way that is right on a weakly ordered processor, which qemu does not show."""

import subprocess
import sys

import pytest

from tests.compiler.backends.cpu.ports import workloads
from tests.compiler.backends.cpu.ports.races import reporting_accesses
from tests.compiler.backends.cpu.ports.replay import Replay, needs
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.target import Processor

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    needs("gcc", "setarch"),
]


def sanitized(folder):
    """ThreadSanitizer cannot start where addresses are very random. `setarch` turns that off."""
    compiler, launcher = ["gcc", "-no-pie", "-fsanitize=thread"], ["setarch", "-R"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("ThreadSanitizer needs `setarch -R`, which this system refuses")
    return Replay(Processor(target.CPU.triple), folder, compiler, launcher)


@pytest.fixture(scope="module")
def sanitizer(tmp_path_factory):
    return sanitized(tmp_path_factory.mktemp("sanitizer"))


@pytest.mark.parametrize("workload", workloads.ALL, ids=lambda work: work.__name__)
def test_no_two_accesses_race(sanitizer, workload):
    with reporting_accesses(), sanitizer.replaying() as thread_counts:
        workload()
    assert max(thread_counts) > 1


@pytest.mark.parametrize("weakened", [{"acq_rel": "acquire"}, {"acquire": "monotonic"}])
def test_a_weaker_barrier_is_caught(weakened, tmp_path):
    with (
        reporting_accesses(**weakened),
        sanitized(tmp_path).replaying(),
        pytest.raises(ChildProcessError, match="data race"),
    ):
        workloads.exchange()
