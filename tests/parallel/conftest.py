import os

import pytest

# A job of the local executor is a child of the test process, and its number is its process id.
SQUEUE = """#!/bin/sh
ps -A -o pid= -o ppid= -o stat= | awk -v parent=$PPID '$2 == parent && $3 !~ /Z/ { print $1 "|RUNNING|None" }'
"""


@pytest.fixture
def slurm_programs(tmp_path, monkeypatch):
    """A folder, first on the PATH, of stand-ins for Slurm's programs."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("sbatch", "srun", "scancel", "squeue"):
        (folder / name).write_text(SQUEUE if name == "squeue" else "#!/bin/sh\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def local_slurm(slurm_programs, monkeypatch):
    """`slurm=True` submits to submitit's local executor."""
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(submitit, "SlurmExecutor", submitit.LocalExecutor)
