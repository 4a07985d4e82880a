"""Two processes on loopback, started with a launcher's variables."""

import json
import socket

import pytest

import jaxconv
from jaxconv import TrainConfig
from jaxconv.files import cache_folder
from tests.helpers import assert_close, blobs, python, tiny_net, write_folders

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 6, "batch_size": 8, "optimizer": "sgd", "holdout": 0.2}
SCRIPT = f"""
import json, sys, jax, jaxconv
from jaxconv.data import images
from jaxconv.runs import feeds, run
from tests.helpers import tiny_net
data, out, cache, *layouts = sys.argv[1:]
jax.config.update("jax_compilation_cache_dir", cache)
jaxconv.join_processes()
read, decoded, used, found = images.read_file, [], [], {{}}
images.read_file = lambda path, hints: hints.side != 64 and decoded.append(path.name) or read(path, hints)
run.open_feed = lambda *x: used.append(feed := feeds.open_feed(*x)) or feed
for layout in layouts:
    config = jaxconv.TrainConfig(**{SETTINGS}, parallel=layout)
    jaxconv.fit(tiny_net(), data, config, f"{{out}}/{{layout}}")
    found.setdefault("decoded", list(decoded))
found["feeds"] = [type(feed).__name__ for feed in used]
found["caches"] = jax.config.jax_enable_compilation_cache
print(json.dumps(found))
"""  # noqa: E501
LAUNCHERS = {
    "srun": lambda rank: {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_PROCID": rank,
    },
    "mpirun": lambda rank: {
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
        "OMPI_COMM_WORLD_RANK": rank,
        "PMIX_NAMESPACE": "prterun-localhost-1@1",
    },
}


@pytest.mark.parametrize(
    ("launcher", "layouts", "is_cache_shared"),
    [("srun", ["towers", "pmap"], False), ("mpirun", ["hybrid"], True)],
)
def test_they_share_the_scan_and_its_cache_and_match_one_process(
    tmp_path, on_cpu, launcher, layouts, is_cache_shared
):
    data, pair = write_folders(tmp_path / "data", *blobs(128)), []
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"JAX_COORDINATOR_PORT": port, "JAXCONV_CACHE": str(tmp_path / "cache")}
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(cache_folder() / "kernels")
    for rank in "01":
        compiled = tmp_path / f"compiled{'' if is_cache_shared else rank}"
        arguments = "-c", SCRIPT, data, tmp_path, compiled, *layouts
        pair.append(python(*arguments, env=LAUNCHERS[launcher](rank) | shared))
    try:
        alone = jaxconv.fit(tiny_net(), data, TrainConfig(**SETTINGS, devices=1), tmp_path / "one")
        outputs = [process.communicate(timeout=200) for process in pair]
    finally:
        for process in pair:
            process.kill()
    assert [process.returncode for process in pair] == [0, 0], outputs
    first, second = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert first["caches"] == second["caches"] == is_cache_shared
    assert first["feeds"] == second["feeds"] == ["Resident"] * len(layouts)
    assert len(first["decoded"]) == len(second["decoded"]) == 64
    assert len({*first["decoded"], *second["decoded"]}) == 128
    for layout in layouts:
        pixels = blobs(8, seed=1)[0]
        assert_close(jaxconv.load(tmp_path / layout).predict(pixels), alone.predict(pixels), 1e-4)
