import subprocess
import sys

import pytest

import tmask_cache as tc
from tests.parallel import toy_jobs
from tests.parallel.checks import PIPELINE
from tests.system.stand_ins import pretend_cuda
from tmask_cache import Cluster, Compute, UserError
from tmask_cache.parallel.slurm import SlurmJobs, sbatch_options
from tmask_cache.parallel.workers import Workers


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"jobs": 4}, "--jobs is for Slurm"),
        ({"device": "cpu", "devices": "cpu,cpu"}, "Give one of them"),
        ({"devices": "cpu,0"}, "one kind"),
        ({"devices": ["cpu"] * 65}, "at most 64"),
        ({"devices": "cuda:98,cuda:99"}, "no device 'cuda:98'"),
        ({"slurm": True, "jobs": 1001}, "1000"),
        ({"slurm": True, "time": "soon"}, "time"),
        ({"slurm": True, "partition": "a\nb"}, "partition"),
        ({"slurm": True, "sbatch": "qos=a\nb"}, "long option"),
        ({"slurm": True, "sbatch": "gres=gpu:65"}, "limit of 64"),
        ({"slurm": True, "gpus": 1, "devices": "0,1"}, "no device 'cuda:1'"),
    ],
)
def test_unusable_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Workers(Cluster(**settings))


def test_devices_come_as_numbers_names_or_lists():
    for typed in ("0,1", "cuda, cuda:1", [0, 1], ["cuda:0", "1"]):
        assert Cluster(devices=typed).devices == ("cuda:0", "cuda:1")


def test_one_device_needs_no_worker_process():
    assert Workers(Compute(device="cpu")).in_this_process and Workers(Cluster(devices="cpu")).in_this_process


def test_all_is_every_gpu_and_precision_suits_the_oldest(monkeypatch):
    pretend_cuda(monkeypatch, [90, 75, 90])
    workers = Workers(Cluster(devices="all"))
    assert (str(workers), str(workers.planning_device)) == ("cuda:0, cuda:1, cuda:2", "cuda:1")


def test_the_settings_and_a_slurm_jobs_body_load_no_torch_or_submitit():
    script = "import sys, tmask_cache.parallel.slurm; assert not {'torch', 'submitit'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_slurm_needs_submitit(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(UserError, match="pip install submitit"):
        Workers(Cluster(slurm=True))
    assert Workers(Cluster(devices="cpu,cpu")).run(tmp_path, toy_jobs.describe_self, {"together": 1}, 2, int, int)


def test_slurm_is_refused_off_a_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="login node"):
        Workers(Cluster(slurm=True))


def test_a_login_node_resolves_auto_for_the_jobs_gpus(world, slurm_programs):
    (world.root / "p.toml").write_text(PIPELINE.replace('precision = "float32"', ""))
    runs = world.json("sweep", world.root / "p.toml", "--slurm", "--gpus", 2, "--dry-run")["runs"]
    assert {run["settings"]["precision"] for run in runs if run["settings"]["probe"] in ("step", "attn")} == {
        "bfloat16"
    }

    world.without_caches()
    settings = tc.ExtractSettings(backbone=world.backbone, image_size=56, frames=4)
    on_cluster = tc.extract_tokens(settings, world.workspace, Cluster(slurm=True), dry_run=True)
    named = tc.extract_tokens(settings.changed(precision="float16"), world.workspace, dry_run=True)
    assert (on_cluster.cache, on_cluster.bytes_needed) == (named.cache, named.bytes_needed)
    assert not (world.workspace / "jobs").exists()


def test_the_batch_script_asks_for_what_was_set(slurm_programs, tmp_path):
    (slurm_programs / "sbatch").write_text("#!/bin/sh\necho Submitted batch job 7\n")
    extra = ("qos=long", "exclusive", "constraint=a100|h100")
    cluster = Cluster(slurm=True, gpus=2, time=90, partition="gpu", account="lab", memory_gb=64, sbatch=extra)
    SlurmJobs(tmp_path / "job", cluster).start(0)
    lines = (tmp_path / "job/slurm/7_submission.sh").read_text().splitlines()
    wanted = "gres=gpu:2 cpus-per-task=16 time=90 partition=gpu account=lab mem=61036M qos=long exclusive job-name=job"
    assert {f"#SBATCH --{option}" for option in (*wanted.split(), "constraint='a100|h100'")} <= set(lines)


@pytest.mark.parametrize(
    ("sbatch", "gpus", "options"),
    [
        (["gres=gpu:a100:2"], 2, {"gres": "gpu:a100:2", "cpus_per_task": 16}),
        (["gres=gpu:a100"], 1, {"gres": "gpu:a100", "cpus_per_task": 8}),
        (["gres=gpu:1g.5gb:2,scratch:9,gpu:t4"], 3, {"gres": "gpu:1g.5gb:2,scratch:9,gpu:t4", "cpus_per_task": 24}),
        (["gres=shard:4"], 1, {"gres": "shard:4", "cpus_per_task": 8}),
        (["gpus=a100:4"], 4, {"gpus": "a100:4", "cpus_per_task": 32}),
        (["gpus-per-node=2", "cpus-per-gpu=12"], 2, {"gpus_per_node": "2", "cpus_per_gpu": "12"}),
        (["gpus-per-task=2", "cpus-per-task=40"], 2, {"gpus_per_task": "2", "ntasks": 1, "cpus_per_task": "40"}),
    ],
)
def test_gpus_that_sbatch_books_are_booked_once_and_each_gets_a_worker(sbatch, gpus, options):
    cluster = Cluster(slurm=True, sbatch=sbatch)
    assert cluster.job_devices == [f"cuda:{number}" for number in range(gpus)]
    assert sbatch_options(cluster) == {"time": "4:00:00", **options}


def test_a_login_node_with_a_useless_card_can_plan(slurm_programs, monkeypatch):
    monkeypatch.setattr("tmask_cache.system.nvidia.card_present", lambda: True)
    pretend_cuda(monkeypatch, [])
    assert str(Workers(Cluster(slurm=True))) == "cuda:0 in 1 Slurm job"


def test_only_jobs_that_slurm_will_not_run_again_have_ended(slurm_programs, tmp_path, monkeypatch):
    monkeypatch.setattr("tmask_cache.parallel.slurm._SECONDS_BETWEEN_QUERIES", (0, 0))
    jobs = SlurmJobs(tmp_path / "job", Cluster(slurm=True))
    for slot in range(5):
        (slurm_programs / "sbatch").write_text(f"#!/bin/sh\necho Submitted batch job {slot}\n")
        jobs.start(slot)
    (slurm_programs / "squeue").write_text("#!/bin/sh\necho Socket timed out >&2; exit 1\n")
    assert jobs.ended() == {}
    listed = "0|PENDING|BeginTime\n1|TIMEOUT|TimeLimit\n2|COMPLETING|None\n3|PREEMPTED|None"
    (slurm_programs / "squeue").write_text(f"#!/bin/sh\necho '{listed}'\n")
    found = {slot: ending.how for slot, ending in jobs.ended().items()}
    assert found == {1: "TIMEOUT", 3: "PREEMPTED", 4: "no longer in the queue"}
    assert jobs.ended() == {}


def test_a_path_that_slurm_would_expand_is_refused(slurm_programs, tmp_path):
    with pytest.raises(UserError, match="cannot write logs"):
        SlurmJobs(tmp_path / "100%j", Cluster(slurm=True))
