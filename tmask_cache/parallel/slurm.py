"""Workers in Slurm jobs, through submitit. Each job starts its node's workers as any machine does."""

import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.parallel.worker import Ending, LocalWorkers, read_statuses
from tmask_cache.system.progress import log

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# A cluster's controller is shared, so it is asked less often as the work goes on.
_SECONDS_BETWEEN_QUERIES = (1, 30)


def check_slurm() -> None:
    """Refuse now what would otherwise fail after the planning."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UserError(
            "--slurm needs submitit, which is not installed. Run `pip install submitit`, "
            "or install tmask-cache with its extra: tmask-cache[slurm]."
        ) from None
    if absent := [program for program in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(program)]:
        raise UserError(
            f"--slurm needs Slurm's {absent[0]}, which is not on the PATH. Run this on a cluster's login node, "
            "or use this machine's GPUs with --devices all."
        )


def sbatch_options(cluster: Cluster) -> dict[str, Any]:
    options: dict[str, Any] = {
        "time": cluster.time,
        "partition": cluster.partition,
        "account": cluster.account,
        "cpus-per-task": cluster.job_cores,
        "gres": cluster.job_gpus and cluster.sbatch_gpus is None and f"gpu:{cluster.job_gpus}",
        "mem": cluster.memory_gb and f"{math.ceil(cluster.memory_gb * 1e9 / 2**20)}M",
    }
    asked = cluster.sbatch_given
    # Slurm refuses a job that asks for its cores or its memory in two ways.
    if "cpus-per-gpu" in asked:
        del options["cpus-per-task"]
    if asked.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        del options["mem"]
    options |= {name: value or True for name, value in asked.items()}
    if "gpus-per-task" in asked:
        options.setdefault("ntasks", 1)
    return {name.replace("-", "_"): value for name, value in options.items() if value}


class SlurmJobs:
    """A job for each slot."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        import submitit

        if set(str(folder)) & set("%\\'\n"):
            raise UserError(
                f"Slurm cannot write logs under {folder}: the path has a %, \\, ' or line break. "
                "Give --workspace a link to the workspace that has none."
            )
        self._folder, self._cluster = folder, cluster
        self._executor = submitit.SlurmExecutor(folder / "slurm")
        options = {**sbatch_options(cluster), "job_name": folder.name}
        # Without srun the job's one process has the whole allocation, whatever the version of Slurm.
        self._executor.update_parameters(
            use_srun=False, stderr_to_stdout=True, wckey=None, additional_parameters=options
        )
        self._jobs: dict[int, submitit.Job[None]] = {}
        self._began = self._due = time.monotonic()
        self._reasons: set[str] = {"None"}

    def start(self, slot: int) -> None:
        from submitit.core.utils import FailedJobError

        cluster, devices = self._cluster, self._cluster.job_devices
        given = str(self._folder), devices, cluster.memory_gb, cluster.job_cores, slot * len(devices)
        try:
            self._jobs[slot] = self._executor.submit(run_node, *given)
        except FailedJobError as error:
            asked = " ".join(f"--{name.replace('_', '-')}={value}" for name, value in sbatch_options(cluster).items())
            raise UserError(
                f"Slurm refused a job with {asked}:\n{str(error).strip()}\n"
                "`sinfo` lists the partitions. Set --partition, --account, --gpus, --cores, --memory-gb or --time."
            ) from None
        log.info(f"Submitted Slurm job {self._jobs[slot].job_id}.")

    def ended(self) -> dict[int, Ending]:
        """By slot, those that have ended since the last call. A job that Slurm itself requeues has not."""
        if (now := time.monotonic()) < self._due:
            return {}
        least, most = _SECONDS_BETWEEN_QUERIES
        self._due = now + min(most, max(least, (now - self._began) / 20))
        # submitit would ask sacct, which needs an accounting database and knows nothing without one.
        query = ["squeue", "--noheader", "--all", "--states=all", f"--name={self._folder.name}", "--format=%i|%T|%r"]
        answer = subprocess.run(query, capture_output=True, text=True)
        if answer.returncode:
            log.info(f"squeue failed, and will be asked again: {answer.stderr.strip()}")
            return {}
        listed = {number: rest for number, *rest in (line.split("|", 2) for line in answer.stdout.splitlines())}
        endings = {}
        for slot, job in list(self._jobs.items()):
            state, reason = listed.get(job.job_id, ("no longer in the queue", ""))
            if state in _ENDED or job.job_id not in listed:
                endings[slot] = Ending(f"Slurm job {job.job_id}", state, self._jobs.pop(slot).paths.stdout)
            elif state == "PENDING" and reason not in self._reasons:
                self._reasons.add(reason)
                log.info(f"Slurm job {job.job_id} is waiting in the queue: {reason}.")
        return endings

    def stop(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].cancel(check=False)


def run_node(folder: str, devices: list[str], memory_gb: float | None, cores: int | None, first: int) -> None:
    """The body of a job. It ends with its first worker: either all is done, or the job is to be replaced."""
    # submitit ignores SIGTERM, which would keep a cancelled job on its node until Slurm kills it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    workers = LocalWorkers(Path(folder), devices, memory_gb, cores, first)
    try:
        for slot in range(len(devices)):
            workers.start(slot)
        while not (endings := workers.ended()):
            time.sleep(0.2)
    finally:
        workers.stop()
    if not any(status.done for status in read_statuses(Path(folder)).values()):
        sys.exit(
            "\n".join(f"{ending.who} ended ({ending.how}). Its log is {ending.log}" for ending in endings.values())
        )
