import gc
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import pytest

import jaxconv

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile as for users, which is slow")


def pytest_configure(config):
    """The tests compile many tiny programs and run each once or twice."""
    if not config.getoption("optimised"):
        flags = ["--xla_backend_optimization_level=0", os.environ.get("XLA_FLAGS", "")]
        if jax.__version_info__ < (0, 11):  # later ones have only the slower code generator
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    gc.set_threshold(100_000)  # tracing makes many objects, and few of them are garbage


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("ops", "parallel") and not item.get_closest_marker("slow"):
            item.add_marker("optimised")
    # The longest file first, so that it does not end up running alone.
    items.sort(key=lambda item: item.path.name != "test_processes.py")


@pytest.fixture(scope="session")
def real_data():
    if "JAXCONV_TEST_DATA" not in os.environ:
        pytest.skip("JAXCONV_TEST_DATA is not set")
    return Path(os.environ["JAXCONV_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory, pytestconfig):
    compiled = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAXCONV_CACHE"] = str(cache := tmp_path_factory.mktemp("cache"))
    # Kernels are stored under a digest of their source, so all tests may share them.
    (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))


@contextmanager
def cpu_devices():
    before = jax.config.jax_default_device
    jax.config.update("jax_default_device", "cpu")  # in every thread, unlike the context manager
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda backend="cpu", find=jax.devices: find(backend))
        patch.setattr(jax, "local_devices", partial(jax.local_devices, backend="cpu"))
        yield
    jax.config.update("jax_default_device", before)


@pytest.fixture
def on_cpu():
    """For a test that needs several devices, or what only the CPU promises, beside a GPU too."""
    with cpu_devices():
        yield


@pytest.fixture(scope="module")
def module_on_cpu():
    with cpu_devices():
        yield


@pytest.fixture
def cuda_forms(monkeypatch):
    """The operators take CUDA's forms, on whatever device there is."""

    def as_on_cuda(*arrays, default, cuda=None, cpu=None):
        return (cuda or default)(*arrays)

    monkeypatch.setattr("jaxconv.ops.platforms.by_platform", as_on_cuda)


@pytest.fixture
def as_gpu(cuda_forms, monkeypatch):
    """Every choice is made as for a GPU with bfloat16 and 10 GB to spare."""
    monkeypatch.setattr("jaxconv.parallel.layout.Layout.platform", "gpu")
    monkeypatch.setattr("jaxconv.parallel.devices.computes_bfloat16", lambda _: True)
    for module in ("placement", "feeds"):
        monkeypatch.setattr(f"jaxconv.runs.{module}.free_memory", lambda _: 10**10)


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


@pytest.fixture(scope="module")
def small_default_weights():
    """A narrow ConvNeXt stands in for the download."""
    from jaxconv.models.convnext import ConvNeXt
    from tests.helpers import random_classifier

    classifier = random_classifier(ConvNeXt((1, 1, 1, 1), 5, width=1 / 24), 224)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxconv.interop.pytorch.load_from_hub", lambda _: classifier)
        yield classifier
