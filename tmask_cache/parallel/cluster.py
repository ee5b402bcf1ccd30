"""Settings for spreading work over several devices or a Slurm cluster."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tmask_cache.errors import UserError
from tmask_cache.settings import Compute, Names

MAX_DEVICES = 64
MAX_JOBS = 1000
_CORES_PER_GPU = 8
_SLURM_ONLY = ("jobs", "gpus", "cores", "time", "partition", "account", "sbatch")
# These end up in a batch script, where a line break would start a command.
_NAME = r"^[\w.,+@/-]+$"
_SBATCH_OPTION = r"^[a-z][a-z-]*(=[^\r\n]+)?$"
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
    def job_gpus(self) -> int:
        return int(self.asked_devices[0] != "cpu") if self.gpus is None else self.gpus

    @property
    def job_cores(self) -> int | None:
        return self.cores or _CORES_PER_GPU * self.job_gpus or None

    @property
    def job_devices(self) -> list[str]:
        """The devices of one Slurm job's workers. They follow from the settings: a login node has none to look at."""
        if self.asked_devices not in (["all"], ["auto"]):
            return self.asked_devices
        return [f"cuda:{number}" for number in range(self.job_gpus)] or ["cpu"]
