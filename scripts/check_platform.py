"""Stops an install on a system for which the pinned dependencies have no wheels.

`make` and `setup.py` run it, under a Python of any age, so it keeps to old syntax.
"""

import platform
import sys


def _version(text: str) -> "tuple[int, ...]":
    return tuple(int(part) for part in text.split(".")[:2] if part.isdigit())


def problem(python: str, system: str, machine: str, release: str) -> str:
    """Why the project cannot be installed, or an empty text.

    `release` is the version of macOS, or on Linux that of glibc.
    """
    if not (3, 11) <= _version(python) <= (3, 13):
        return (
            f"estimator-cls needs Python 3.11 to 3.13, and this is {python}. Use one of those, "
            "as in: make demo PYTHON=python3.13"
        )
    if system == "Linux" and machine in ("x86_64", "aarch64") and _version(release) >= (2, 28):
        return ""
    if system == "Darwin" and machine == "arm64" and _version(release) >= (14,):
        return ""
    return (
        "estimator-cls needs Linux on x86-64 or Arm64 with glibc 2.28 or newer, or macOS 14 or "
        f"newer on Apple silicon. This is {system} on {machine} ({release or 'no glibc'}). Use WSL "
        "on Windows, and the Dockerfile's train target elsewhere."
    )


if __name__ == "__main__":
    version = platform.mac_ver()[0] or platform.libc_ver()[1]
    found = problem(platform.python_version(), platform.system(), platform.machine(), version)
    if found:
        sys.exit(found)
