"""The bubblewrap options that stand for a policy."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from jianmu_sandbox.errors import NoIsolationError
from jianmu_sandbox.paths import WORKSPACE, explained, opened_folder
from jianmu_sandbox.policy import Policy

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc holds accounts, keys and the addresses of private services.
_SYSTEM_SETTINGS = ("alternatives", "fonts", "ld.so.cache", "localtime")
_NETWORK_SETTINGS = ("hosts", "nsswitch.conf", "resolv.conf", "ssl/certs", "pki/ca-trust")
_PATH = "/usr/local/bin:/usr/bin:/bin"


def find_bubblewrap(program: str) -> str:
    """The path of bubblewrap, or an error that says why commands cannot run."""
    if sys.platform != "linux":
        raise NoIsolationError(
            "The command was not run: isolation needs bubblewrap, which exists only on Linux."
        )
    found = shutil.which(program)
    if found is None:
        raise NoIsolationError(
            f"The command was not run: isolation needs bubblewrap, and {program!r} was not found. "
            "Install the system package bubblewrap."
        )
    return found


def options(
    policy: Policy, roots: Mapping[PurePosixPath, Path], stack: contextlib.ExitStack
) -> tuple[list[str], list[int]]:
    """The options, and the descriptors that they name. *stack* closes those."""
    words = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--hostname", "sandbox"]
    words += ["--share-net"] if policy.network else []
    words += _system(policy)
    descriptors = []
    for seen, real in {**{PurePosixPath(each): each for each in policy.mounts}, **roots}.items():
        # A descriptor, unlike a path, cannot be swapped for a link before it is mounted.
        with explained(seen):
            descriptors.append(stack.enter_context(opened_folder(real)))
        writable = seen == WORKSPACE and not policy.read_only
        words += ["--bind-fd" if writable else "--ro-bind-fd", str(descriptors[-1]), str(seen)]
    # These are in memory and have no size, so a command could fill them.
    words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(WORKSPACE), "--clearenv"]
    for name, value in _environment(policy).items():
        words += ["--setenv", name, value]
    return words, descriptors


def limited(policy: Policy, command: list[str]) -> list[str]:
    """*command* under the limits that the kernel enforces for each process."""
    return [
        "/usr/bin/prlimit",
        f"--data={policy.memory}",
        f"--fsize={policy.max_file_size}",
        # One more, for the process with which bubblewrap reaps the others.
        f"--nproc={policy.max_processes + 1}",
        "--core=0",
        "--",
        *command,
    ]


def _system(policy: Policy) -> list[str]:
    words = ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        words += ["--size", str(policy.memory // 2 + 1), "--tmpfs", scratch]
    settings = _SYSTEM_SETTINGS + (_NETWORK_SETTINGS if policy.network else ())
    shared = [*_SYSTEM_FOLDERS, *(f"/etc/{name}" for name in settings)]
    if policy.python:
        prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
        shared += sorted(prefixes - {"/", *shared})
    for path in shared:
        words += ["--ro-bind-try", path, path]
    # A link on the way to the interpreter may be in a folder, such as ~/.local/bin, that stays out.
    link = Path(sys.executable)
    while policy.python and link.is_symlink():
        if not any(link.is_relative_to(folder) for folder in shared):
            words += ["--symlink", str(link.resolve()), str(link)]
        link = Path(os.path.normpath(link.parent / link.readlink()))
    return words


def _environment(policy: Policy) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:{_PATH}" if policy.python else _PATH
    passed = {name: os.environ[name] for name in policy.pass_env if name in os.environ}
    return {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8", **policy.env, **passed}
