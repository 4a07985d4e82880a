import os
from pathlib import Path

import jax
import pytest

import jaxconv

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# The tests compile many tiny programs and run each once or twice.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")


def pytest_collection_modifyitems(items):
    """The longest file first, so that it does not end up running alone."""
    items.sort(key=lambda item: item.path.name != "test_processes.py")


@pytest.fixture(scope="session")
def real_data():
    if "JAXCONV_TEST_DATA" not in os.environ:
        pytest.skip("JAXCONV_TEST_DATA is not set")
    return Path(os.environ["JAXCONV_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    compiled = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAXCONV_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def command(capsys):
    """Runs `jaxconv ARGS` in this process, and gives its output, or its message if it must fail."""
    from jaxconv.cli.main import main

    def run(*args, status=0):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
            found = 0
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture(scope="module")
def vgg16(real_data):
    return jaxconv.load("hf:timm/vgg16.tv_in1k")
