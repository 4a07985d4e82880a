from tests.helpers import python, run_python


def test_importing_starts_no_backend_and_loads_nothing_heavy():
    run_python(
        "-c",
        """
import sys, jax
before = dict(jax.config.values)
import jaxconv, jaxconv.models
jaxconv.fit, jaxconv.data.batches, jaxconv.make_train_step, jaxconv.analysis.attacks.Attacker
assert {name: jax.config.values[name] for name in before} == before
jax.config.update("jax_num_cpu_devices", 3)  # fails once a backend has started
heavy = "tensorflow_datasets xgboost sklearn matplotlib huggingface_hub onnx lmdb torch".split()
heavy += ["orbax", "tensorboardX"]
assert not [name for name in heavy if name in sys.modules]
""",
    )


def test_batches_that_are_left_open_end_quietly():
    script = """
import jaxconv, numpy
batches = jaxconv.data.batches((numpy.zeros((8, 8, 8, 1), "u1"), [0, 1] * 4), 4)
next(stream := iter(batches))
jaxconv.data.sampling.left_open = stream  # so that it outlives that module's globals"""
    assert "Exception" not in python("-c", script).communicate(timeout=120)[1]
