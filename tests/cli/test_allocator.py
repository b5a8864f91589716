"""shoal train restarts itself with glibc's cache off, but never restarts another program."""

import os
import subprocess
import sys

import pytest

from shoal.cli.allocator import allocator_variables

NOTE = "import os; print('began with', os.environ.get('GLIBC_TUNABLES'), flush=True)"
CALLER = "import sys, shoal.cli; sys.argv[0] = 'shoal'; shoal.cli.main()"


@pytest.mark.skipif(not allocator_variables(), reason="this machine's allocator stays as it is")
@pytest.mark.parametrize(
    ("program", "own", "starts"),
    [
        (["-m", "shoal"], {}, ["None", "glibc.malloc.tcache_count=0"]),
        (["-m", "shoal"], {"GLIBC_TUNABLES": ""}, [""]),
        (["-c", CALLER], {}, ["None"]),
    ],
)
def test_the_starts_of_a_train_command(program, own, starts, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOTE)
    paths = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    environment = os.environ | own | {"PYTHONPATH": paths}
    printed = subprocess.check_output(
        [sys.executable, *program, "train", "--help"], env=environment, text=True, timeout=120
    )
    lines = [line for line in printed.splitlines() if line.startswith("began with")]
    assert lines == [f"began with {value}" for value in starts]
