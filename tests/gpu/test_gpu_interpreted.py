"""Triton chooses between compiling and interpreting as it is imported, so this takes a new process."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_gpu_tests_pass_when_interpreted():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreter"]
    result = subprocess.run(
        [*command, str(Path(__file__).parent)],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
