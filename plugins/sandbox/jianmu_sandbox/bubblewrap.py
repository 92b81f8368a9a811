"""The bubblewrap options that stand for a policy."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from jianmu_sandbox.errors import NoIsolationError, UnsafeFolderError
from jianmu_sandbox.paths import WORKSPACE, explained, opened_folder
from jianmu_sandbox.policy import Policy

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc holds accounts, keys and the addresses of private services.
_SYSTEM_SETTINGS = ("alternatives", "fonts", "ld.so.cache", "localtime")
_NETWORK_SETTINGS = ("hosts", "nsswitch.conf", "resolv.conf", "ssl/certs", "pki/ca-trust")
_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True, slots=True)
class View:
    """What a command sees of the machine, beside what its policy names."""

    roots: Mapping[PurePosixPath, Path]
    guarded: list[Path]
    """Entries of the workspace that stay read-only."""
    private: set[Path]
    """Folders to cover where they lie in the system's, as a project in /usr/src/app does."""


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


def options(policy: Policy, view: View, stack: contextlib.ExitStack) -> tuple[list[str], list[int]]:
    """The options, and the descriptors that they name. *stack* closes those."""
    words = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--hostname", "sandbox"]
    words += ["--share-net"] if policy.network else []
    system, covers = _system(policy, view.private)
    words += system
    descriptors = []
    mounts = {PurePosixPath(each): each for each in policy.mounts}
    for seen, real in {**mounts, **view.roots}.items():
        # A descriptor, unlike a path, cannot be swapped for a link before it is mounted.
        with explained(seen):
            descriptors.append(stack.enter_context(opened_folder(real)))
        writable = seen == WORKSPACE and not policy.read_only
        words += ["--bind-fd" if writable else "--ro-bind-fd", str(descriptors[-1]), str(seen)]
    # A mount point cannot be renamed, so the folders on the way to a guarded entry become ones.
    inside = [path.relative_to(policy.workspace) for path in view.guarded]
    for path in sorted({*inside, *(above for each in inside for above in each.parents[:-1])}):
        with explained(path):
            descriptors.append(_opened_entry(policy.workspace / path))
        stack.callback(os.close, descriptors[-1])
        option = "--ro-bind-fd" if path in inside else "--bind-fd"
        words += [option, str(descriptors[-1]), str(WORKSPACE / path)]
    for cover in covers:
        words += ["--remount-ro", cover]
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


def _opened_entry(path: Path) -> int:
    with opened_folder(path.parent) as folder:
        return os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)


def _covers(shared: str, private: set[Path]) -> list[str]:
    """Where the outermost of the *private* folders appear under the system folder *shared*."""
    real = Path(os.path.realpath(shared))
    if real in private:
        raise UnsafeFolderError(
            f"No command can run while the project or its store is directly in {shared}, which "
            "commands need to read. Move it to a folder of its own."
        )
    inside = {each for each in private if each.is_relative_to(real)}
    outermost = (each for each in inside if inside.isdisjoint(each.parents))
    return sorted(str(shared / each.relative_to(real)) for each in outermost)


def _system(policy: Policy, private: set[Path]) -> tuple[list[str], list[str]]:
    """The options for the system's folders, and the empty folders that cover parts of them."""
    words = ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        words += ["--size", str(policy.memory // 2 + 1), "--tmpfs", scratch]
    settings = _SYSTEM_SETTINGS + (_NETWORK_SETTINGS if policy.network else ())
    shared = [*_SYSTEM_FOLDERS, *(f"/etc/{name}" for name in settings)]
    if policy.python:
        prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
        shared += sorted(prefixes - {"/", *shared})
    covers: list[str] = []
    for path in shared:
        words += ["--ro-bind-try", path, path]
        # This mount hides the covers that were under it, so they are made again.
        covers = [each for each in covers if not Path(each).is_relative_to(path)]
        for cover in _covers(path, private):
            words += ["--tmpfs", cover]
            covers.append(cover)
    # A link on the way to the interpreter may be in a folder, such as ~/.local/bin, that stays out.
    link = Path(sys.executable)
    while policy.python and link.is_symlink():
        if not any(link.is_relative_to(folder) for folder in shared):
            words += ["--symlink", str(link.resolve()), str(link)]
        link = Path(os.path.normpath(link.parent / link.readlink()))
    return words, covers


def _environment(policy: Policy) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:{_PATH}" if policy.python else _PATH
    passed = {name: os.environ[name] for name in policy.pass_env if name in os.environ}
    return {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8", **policy.env, **passed}
