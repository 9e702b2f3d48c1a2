"""The quantities of a scenario file, as seconds, bytes and bits per second."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BITS_PER_SECOND = {"bps": 1.0, "kbps": 1e3, "Kbps": 1e3, "Mbps": 1e6, "Gbps": 1e9}
_BYTES = {"": 1.0, "B": 1.0, "KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}
_BYTES |= {"KiB": 2.0**10, "MiB": 2.0**20, "GiB": 2.0**30, "TiB": 2.0**40}


def duration(value: str | float) -> float:
    return 0.0 if value == 0 else _parse(value, _SECONDS)


def bandwidth(value: str) -> float:
    return _parse(value, _BITS_PER_SECOND)


def size(value: str | float) -> float:
    return _parse(value, _BYTES)


def _parse(value: str | float, units: dict[str, float]) -> float:
    match = re.fullmatch(r"([0-9.]+(?:[eE][-+]?[0-9]+)?) *([A-Za-z]*)", str(value))
    if match is None or match[2] not in units:
        raise ValueError(f"cannot read {value!r}: the units here are {', '.join(units)}")
    return float(match[1]) * units[match[2]]
