"""Settings for spreading work over several devices or a Slurm cluster."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tmask_cache.errors import UserError
from tmask_cache.settings import Compute, Names

MAX_DEVICES = 64
MAX_JOBS = 1000
# Extraction could use more, but a job that asks for more than its share of a node may be refused.
_CORES_PER_GPU = 8
_SLURM_ONLY = ("jobs", "gpus", "cores", "time", "partition", "account", "sbatch")
# These end up in a batch script, where a line break would start a command.
_NAME = r"^[\w.,+@/-]+$"
_SBATCH_OPTION = r"^[a-z][a-z-]*(=[^\r\n]+)?$"
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")
_SLURM_TIME = r"^(\d+-)?\d+(:\d+){0,2}$"


def _device_names(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for entry in listed for name in str(entry).split(",")]
    return [{"cuda": "cuda:0"}.get(name, f"cuda:{name}" if name.isdecimal() else name) for name in names]


class Cluster(Compute):
    """Where work runs, with several workers."""

    devices: Annotated[tuple[str, ...], BeforeValidator(_device_names)] = Field(
        default=(), max_length=MAX_DEVICES, description="One worker on each: all, or a list such as 0,1 or cpu,cpu."
    )
    slurm: bool = Field(default=False, description="Run the workers in Slurm jobs, and wait for them.")
    jobs: int = Field(default=1, ge=1, le=MAX_JOBS, description="Slurm: number of jobs.")
    gpus: int | None = Field(
        default=None, ge=0, le=MAX_DEVICES, description="Slurm: GPUs for each job. Default: 1, or 0 with --device cpu."
    )
    cores: int | None = Field(
        default=None, ge=1, description=f"Slurm: cores for each job. Default: {_CORES_PER_GPU} for each GPU."
    )
    time: Annotated[str, BeforeValidator(str)] = Field(
        default="4:00:00",
        pattern=_SLURM_TIME,
        description="Slurm: time for each job, as minutes, H:M:S or D-H:M:S. One that runs out is replaced.",
    )
    partition: str | None = Field(default=None, pattern=_NAME, description="Slurm: partition.")
    account: str | None = Field(default=None, pattern=_NAME, description="Slurm: account.")
    sbatch: Names = Field(default=(), description="Slurm: any other sbatch option, such as qos=long; repeatable.")

    @classmethod
    def of(cls, compute: Compute) -> "Cluster":
        return compute if isinstance(compute, cls) else cls(**compute.given())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        fields = type(self).model_fields
        if not self.slurm and (stray := [name for name in _SLURM_ONLY if getattr(self, name) != fields[name].default]):
            raise UserError(f"--{stray[0]} is for Slurm jobs. Add --slurm, or use this machine's GPUs with --devices.")
        if self.devices and self.device != "auto":
            raise UserError("Both --device and --devices are set. Give one of them.")
        if len({name.partition(":")[0] for name in self.devices}) > 1:
            raise UserError(
                f"--devices is {','.join(self.devices)}. Give all, or devices of one kind, such as 0,1 or cpu,cpu: "
                "different kinds round differently."
            )
        if odd := [option for option in self.sbatch if not re.fullmatch(_SBATCH_OPTION, option)]:
            raise UserError(f"--sbatch is {odd[0]!r}. Give a long option without its dashes, such as qos=long.")
        if self.job_gpus > MAX_DEVICES:
            raise UserError(
                f"--sbatch asks for {self.job_gpus} GPUs a job, over the limit of {MAX_DEVICES}. Use --jobs."
            )
        if self.slurm:
            present = [*(f"cuda:{number}" for number in range(self.job_gpus)), "cpu"]
            if absent := [name for name in self.job_devices if name not in present]:
                raise UserError(
                    f"A job with --gpus {self.job_gpus} has no device {absent[0]!r}. It has: {', '.join(present)}."
                )
        return self

    @property
    def asked_devices(self) -> list[str]:
        return list(self.devices) or _device_names(self.device)

    @property
    def sbatch_given(self) -> dict[str, str]:
        """The --sbatch options by name. A flag's value is empty."""
        return {name: value for name, _, value in (option.partition("=") for option in self.sbatch)}

    @property
    def sbatch_gpus(self) -> int | None:
        """The GPUs that --sbatch asks for, if it does: as gres=gpu[:TYPE][:COUNT] or gpus=[TYPE:]COUNT, or lists."""
        given = self.sbatch_given
        in_gres = [entry for entry in given.get("gres", "").split(",") if entry.split(":")[0] == "gpu"]
        entries = next((given[name].split(",") for name in _GPU_OPTIONS if name in given), in_gres)
        counts = [entry.rpartition(":")[2] for entry in entries]
        return sum(int(count) if count.isdecimal() else 1 for count in counts) if counts else None

    @property
    def job_gpus(self) -> int:
        """--sbatch overrides --gpus, as it does every option."""
        default = int(self.asked_devices[0] != "cpu")
        return next(count for count in (self.sbatch_gpus, self.gpus, default) if count is not None)

    @property
    def job_cores(self) -> int | None:
        for name, times in (("cpus-per-task", 1), ("cpus-per-gpu", self.job_gpus)):
            if (count := self.sbatch_given.get(name, "")).isdecimal():
                return int(count) * times
        return self.cores or _CORES_PER_GPU * self.job_gpus or None

    @property
    def job_devices(self) -> list[str]:
        """The devices of one Slurm job's workers. They follow from the settings: a login node has none to look at."""
        if self.asked_devices not in (["all"], ["auto"]):
            return self.asked_devices
        return [f"cuda:{number}" for number in range(self.job_gpus)] or ["cpu"]
