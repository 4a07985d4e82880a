"""A process's place and GPUs, from the variables that launchers set. No connection is made."""

import os
import subprocess
from types import SimpleNamespace

import jax
import pytest

from jaxconv import UserError, resources
from jaxconv.data import open_dataset
from jaxconv.data.probe import check_same_in_all
from jaxconv.parallel import devices, gpus
from jaxconv.parallel.launchers import find_place
from tests.helpers import blobs

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "3", "SLURM_JOB_ID": "7"}
MPIRUN = {
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}
OPEN_MPI_5 = MPIRUN | {"PMIX_NAMESPACE": "prterun-gpu-07-4242@1", "PMIX_HOSTNAME": "gpu-08"}


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[07-09,12],big1"}, "gpu07"),
        (SRUN | {"SLURM_STEP_NODELIST": "r[1-2]n[03,05]"}, "r1n03"),
        (SRUN | {"SLURM_STEP_NODELIST": "a,b"}, "a"),
        (SRUN | {"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_NODES": "1"}, "127.0.0.1"),
        (MPIRUN | {"OMPI_MCA_orte_hnp_uri": "99.0;tcp://192.0.2.7,192.0.2.8:501"}, "192.0.2.7"),
        (OPEN_MPI_5 | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, "gpu-07"),
        (OPEN_MPI_5 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, "127.0.0.1"),
    ],
)
def test_the_coordinator_is_worked_out(monkeypatch, variables, host):
    monkeypatch.setattr(os, "environ", variables)
    place = find_place(None, None, None)
    assert (place.coordinator.rpartition(":")[0], place.processes, place.rank) == (host, 8, 3)
    assert find_place("given:1", None, None) == ("given:1", 8, 3)


def test_a_batch_script_is_alone_and_what_cannot_be_known_is_said_at_once(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert find_place(None, None, None) is None
    with pytest.raises(UserError, match="--coordinator"):
        find_place(None, 2, 0)
    for variables in (MPIRUN, OPEN_MPI_5 | {"OMPI_COMM_WORLD_RANK": "0"}):  # from a login node
        monkeypatch.setattr(os, "environ", variables)
        with pytest.raises(UserError, match="pass --coordinator"):
            find_place(None, None, None)


def dealt(monkeypatch, processes):
    """Each is (host, the GPUs that its driver lists, CUDA_VISIBLE_DEVICES). Gives their ids."""
    views, taken = {}, {}
    monkeypatch.setattr(gpus, "may_have_accelerators", lambda: True)
    monkeypatch.setattr(gpus, "note", str)
    for is_complete in (False, True):  # the first round collects what each one tells the others
        for rank, (host, listed, visible) in enumerate(processes):

            def gather(view, rank=rank, is_complete=is_complete):
                views[rank] = view
                return [*views.values()] if is_complete else [None] * rank + [view]

            listing = "".join(f"GPU {i}: H100 (UUID: {host}-{x})\n" for i, x in enumerate(listed))
            output = SimpleNamespace(stdout=listing)
            monkeypatch.setattr(subprocess, "run", lambda *_, output=output, **__: output)
            monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
            monkeypatch.setattr(jax.config, "update", lambda _, x, r=rank: taken.update({r: x}))
            on_host = [r for r, x in enumerate(processes) if x[0] == host]
            gpus.take_own_gpus(SimpleNamespace(rank=rank, on_host=on_host, gather=gather))
    return [*taken.values()]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        pytest.param([("a", "w", "0"), ("a", "x", "0")], ["0", "0"], id="gpus-per-task, cgroups"),
        pytest.param([("a", "wx", "0"), ("a", "wx", "1")], ["0", "0"], id="gpus-per-task"),
        pytest.param([(x, "wxyz", "0,1,2,3") for x in "ab"], ["0,1,2,3"] * 2, id="a task a node"),
        pytest.param([(x, "wx", "0,1") for x in "abab"], [*"0011"], id="a task a GPU"),
        pytest.param([("a", "wxyz", None)] * 2, ["0,1", "2,3"], id="numbered by flags"),
        pytest.param([("a", "wx", "-1")] * 2, [], id="hidden"),
    ],
)
def test_every_gpu_gets_one_process(monkeypatch, processes, expected):
    assert dealt(monkeypatch, processes) == expected


def test_more_processes_than_gpus_are_refused(monkeypatch):
    with pytest.raises(UserError, match="3 processes share 2 GPUs"):
        dealt(monkeypatch, [("a", "wx", None)] * 3)


def test_only_flags_that_xla_knows_are_set(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    devices._add_xla_flags("--xla_cpu_no_such_flag=1")
    assert os.environ["XLA_FLAGS"] == "--mine"
    devices._add_xla_flags(devices._PATIENT_COLLECTIVES)
    assert os.environ["XLA_FLAGS"] == f"{devices._PATIENT_COLLECTIVES} --mine"


@pytest.mark.parametrize(("platforms", "is_set"), [("cuda", False), ("cpu", True)])
def test_the_cpus_flags_are_for_the_cpu_alone(monkeypatch, platforms, is_set):
    added, values = [], {"jax_platforms": platforms, "jax_num_cpu_devices": -1}
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=config, devices=list))
    monkeypatch.setattr(devices, "_add_xla_flags", added.append)
    devices.find_devices(cpu_default=2)
    assert bool(added) == is_set


def test_processes_on_one_host_divide_the_cores_that_they_share(monkeypatch):
    monkeypatch.setattr(resources, "_control_groups", lambda _: [])
    monkeypatch.setattr(resources, "allowed_cores", lambda: set(range(16)))
    for others, expected in [([range(16)] * 3, 4), ([range(16, 32)], 16), ([range(8)], 12)]:
        monkeypatch.setattr(resources, "neighbours", [*map(set, others)])
        assert resources.cores() == expected


def test_processes_that_list_other_data_are_refused():
    images, labels = blobs(6)
    told = []
    first = SimpleNamespace(count=2, gather=lambda x: told.append(x) or [x, x])
    check_same_in_all(open_dataset((images, labels)), first)
    second = SimpleNamespace(count=2, gather=lambda x: [told[0], x])
    check_same_in_all(open_dataset((images, labels)), second)
    with pytest.raises(UserError, match="process 1 lists other files or labels"):
        check_same_in_all(open_dataset((images, labels[::-1])), second)
