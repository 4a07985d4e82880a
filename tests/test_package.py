from tests.helpers import run_python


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
