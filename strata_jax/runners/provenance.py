"""What made a report: the flags, the versions and the commit."""

import importlib.metadata
import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from strata_jax.options import flag_name
from strata_jax.runners.command_line import own_flags

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("strata-jax", "jax", "jaxlib", "flax", "numpy")


def commit() -> str:
    """The checkout's commit, or the one that setup.py noted when it built the package."""
    checkout, noted = _PACKAGE.parent, _PACKAGE / "COMMIT"
    if not (checkout / ".git").exists():  # git would find the repository that holds the user's environment
        return noted.read_text("ascii").strip() if noted.exists() else "unknown"
    try:
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # as when a checkout is run without being installed
        return "(not installed)"


def versions() -> dict[str, str]:
    return {name: _version(name) for name in _LIBRARIES} | {"python": platform.python_version()}


def _without_folders(value: Any) -> Any:
    """Reports are for sharing, so a local path is cut to its last part. A hub id stays whole."""
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    if not isinstance(value, str):
        return value
    option, equals, path = value.rpartition("=")  # as in --load mtp=PATH
    local = path.startswith(("~", ".")) or os.path.isabs(path) or os.path.exists(path)
    return option + equals + (Path(path).name or path) if local else value


def flag_values() -> dict[str, Any]:
    """Every flag of the running command that has a value, defaults included."""
    return {name: _without_folders(flag.value) for name, flag in own_flags().items() if flag.value not in (None, [])}


def record() -> dict[str, Any]:
    """For a JSON report."""
    return {"flags": flag_values(), "versions": versions(), "commit": commit()}


def _spelled(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no{name}")
    return f"{flag_name(name)}={shlex.quote(','.join(map(str, value)) if isinstance(value, list) else str(value))}"


def sentence() -> str:
    """For a report in words."""
    libraries = ", ".join(f"{name} {version}" for name, version in versions().items())
    words = " ".join(_spelled(name, value) for name, value in flag_values().items())
    return f"Made by commit {commit()} with {libraries}." + (f" Flags: `{words}`" if words else "")
