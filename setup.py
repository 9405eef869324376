"""Notes the commit in a built package, for reports to state. pyproject.toml describes all else."""

import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist


def note_commit(tree: str) -> None:
    """A build from a source archive has no repository, and keeps the archive's note."""
    package = Path(tree, "strata_jax")
    if Path(".git").exists() and shutil.which("git") and package.is_dir():
        described = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
        (package / "COMMIT").write_text(described.stdout or "unknown", "ascii")


class BuildWithCommit(build_py):
    def run(self) -> None:
        super().run()
        note_commit(self.build_lib)


class ArchiveWithCommit(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        note_commit(base_dir)


setup(cmdclass={"build_py": BuildWithCommit, "sdist": ArchiveWithCommit})
