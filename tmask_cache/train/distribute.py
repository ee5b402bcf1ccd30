"""Planned runs on whichever workers the user chose."""

from collections.abc import Sequence

import torch

from tmask_cache.hardware import choose_device
from tmask_cache.runs.record import Run
from tmask_cache.settings import Compute
from tmask_cache.train.execution import execute
from tmask_cache.train.planning import Planned


def planning_device(compute: Compute) -> torch.device:
    return choose_device(compute.device)


def execute_anywhere(plans: Sequence[Planned], compute: Compute) -> list[Run]:
    return execute(plans, choose_device(compute.device), compute.memory_gb)
