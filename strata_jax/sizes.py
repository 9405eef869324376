"""Counts of bytes, as people read them."""

_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def format_size(size: float) -> str:
    name = next((name for name, unit in _UNITS.items() if size >= unit), "KiB")
    return f"{size / _UNITS[name]:.2f} {name}"
