import os

import pytest

# A job's number is the process id of its batch script, which here ends by becoming the job's Python process.
SBATCH = r"""#!/bin/bash
eval "log=$(sed -n 's/^#SBATCH --output=//p' "$1")"
script=$(sed '/submitit.core._submit/s/^/exec /' "$1")
(
    export SLURM_JOB_ID=$(exec sh -c 'echo $PPID')
    exec bash -c "$script" >"${log//%j/$SLURM_JOB_ID}" 2>&1
) </dev/null >/dev/null 2>&1 &
echo $! >>"$(dirname "$0")/jobs"
echo "Submitted batch job $!"
"""
SQUEUE = """#!/bin/sh
ps -o pid= -o stat= -p "$(paste -sd, "$(dirname "$0")/jobs")" | awk '$2 !~ /Z/ { print $1 "|RUNNING|None" }'
"""
SCANCEL = """#!/bin/sh
kill "$1" 2>/dev/null
"""


@pytest.fixture
def slurm_programs(tmp_path, monkeypatch):
    """A folder, first on the PATH, of stand-ins for Slurm's programs."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("sbatch", "srun", "scancel", "squeue"):
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture(autouse=True)
def _quick_polling(monkeypatch):
    monkeypatch.setattr("tmask_cache.parallel.workers._POLL_SECONDS", 0.05)
    monkeypatch.setattr("tmask_cache.parallel.slurm._SECONDS_BETWEEN_QUERIES", (0.2, 0.2))


@pytest.fixture
def local_slurm(slurm_programs, monkeypatch):
    """`slurm=True` submits to stand-ins that run the real batch script on this machine."""
    pytest.importorskip("submitit")
    for name, script in {"sbatch": SBATCH, "squeue": SQUEUE, "scancel": SCANCEL}.items():
        (slurm_programs / name).write_text(script)
