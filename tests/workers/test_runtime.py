import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_a_process_that_is_pinned_to_one_core_counts_one():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    code = f"{pin}; from passglm_workers.runtime import CORES; print(CORES)"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"
