"""A folder that is unsafe, or cannot be written, is not used."""

import errno
import tempfile

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from strata_jax.compilation_cache import use_compilation_cache


def programs_kept(folder):
    jax.jit(lambda x: x + 1)(1.0)
    return len(list(folder.glob("*-cache")))


@pytest.mark.parametrize("named_to", ["us", "JAX"])
@pytest.mark.parametrize(("mode", "used"), [(0o755, True), (0o777, False), (0o1777, False)])
def test_a_folder_that_anyone_can_write(tmp_path, caplog, named_to, mode, used):
    tmp_path.chmod(mode)
    if named_to == "JAX":
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        compilation_cache.reset_cache()
    use_compilation_cache(tmp_path if named_to == "us" else "auto")
    assert bool(programs_kept(tmp_path)) == used
    assert ["other users can write" in line for line in caplog.messages] == ([] if used else [True])


def test_a_read_only_folder_gives_one_warning(tmp_path, caplog, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # no mode keeps root from writing
    use_compilation_cache(tmp_path)
    assert programs_kept(tmp_path) == 0
    assert ["Read-only file system" in line for line in caplog.messages] == [True]
