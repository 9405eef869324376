import subprocess
import sys

from strata_jax.checkpoint import open_checkpoint


def test_the_command_writes_a_model(tmp_path):
    words = ["tiny-qwen35moe", tmp_path / "random.gguf", "--set", "layers=2", "--mtp=none"]
    subprocess.run([sys.executable, "-m", "experiments.synth_gguf", *words], check=True)
    checkpoint = open_checkpoint(tmp_path / "random.gguf")
    assert (checkpoint.config.architecture, checkpoint.config.layers, checkpoint.draft) == ("qwen35moe", 2, None)
