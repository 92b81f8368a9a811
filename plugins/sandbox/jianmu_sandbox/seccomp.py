"""A system-call filter under which a command can make no setuid or setgid file.

The workspace is mounted `nosuid` only for the command. On the host, such a file would give the
rights of Jianmu's user to whoever ran it. Clearing the bits afterwards would leave a gap, and
would not happen at all after a crash.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
from typing import NamedTuple

from jianmu_sandbox.errors import NoIsolationError


class _Call(NamedTuple):
    """A system call's number, and the places of its arguments."""

    number: int
    mode: int
    flags: int | None = None
    """For a call that uses the mode only when its flags say to create a file."""


_FCHMODAT2 = _Call(452, mode=2)
_X86_64 = {
    "open": _Call(2, mode=2, flags=1),
    "creat": _Call(85, mode=1),
    "chmod": _Call(90, mode=1),
    "fchmod": _Call(91, mode=1),
    "mknod": _Call(133, mode=1),
    "openat": _Call(257, mode=3, flags=2),
    "mknodat": _Call(259, mode=2),
    "fchmodat": _Call(268, mode=2),
    "fchmodat2": _FCHMODAT2,
}
_GENERIC = {
    "mknodat": _Call(33, mode=2),
    "fchmod": _Call(52, mode=1),
    "fchmodat": _Call(53, mode=2),
    "openat": _Call(56, mode=3, flags=2),
    "fchmodat2": _FCHMODAT2,
}
# The numbers are the kernel's AUDIT_ARCH values. All three are little-endian.
_MACHINES = {
    "x86_64": (0xC000003E, _X86_64),
    "aarch64": (0xC00000B7, _GENERIC),
    "riscv64": (0xC00000F3, _GENERIC),
}
# These take the mode in memory, which a filter cannot read. Programs fall back on older calls.
_OPAQUE = {"io_uring_setup": 425, "openat2": 437}
_X32_BIT = 0x40000000
_CREATES = 0o100 | 0o20000000  # O_CREAT, and the bit that is O_TMPFILE's own.

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000


def program() -> bytes:
    """The filter for this machine, in classic BPF."""
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise NoIsolationError(
            f"The command was not run: the system-call filter is for {', '.join(_MACHINES)}, "
            f"and this machine is {machine}."
        )
    architecture, calls = _MACHINES[machine]
    # A 32-bit program has other numbers for the same calls.
    steps = [_step(_LOAD, _MACHINE_AT), _step(_IF_EQUAL, architecture, yes=1)]
    steps += [_step(_RETURN, _KILL), _step(_LOAD, _NUMBER_AT)]
    steps += [_step(_IF_ANY_BIT, _X32_BIT, no=1), _step(_RETURN, _FAIL | errno.ENOSYS)]
    for number in _OPAQUE.values():
        steps += [_step(_IF_EQUAL, number, no=1), _step(_RETURN, _FAIL | errno.ENOSYS)]
    for call in calls.values():
        check = _check_of(call)
        steps += [_step(_IF_EQUAL, call.number, no=len(check)), *check]
    return b"".join([*steps, _step(_RETURN, _ALLOW)])


def _check_of(call: _Call) -> list[bytes]:
    steps = [_argument(call.mode), _step(_IF_ANY_BIT, stat.S_ISUID | stat.S_ISGID, no=1)]
    steps += [_step(_RETURN, _FAIL | errno.EPERM)]
    if call.flags is not None:
        steps = [_argument(call.flags), _step(_IF_ANY_BIT, _CREATES, no=len(steps)), *steps]
    return [*steps, _step(_RETURN, _ALLOW)]


def _argument(place: int) -> bytes:
    return _step(_LOAD, _ARGUMENTS_AT + 8 * place)


def _step(code: int, value: int, yes: int = 0, no: int = 0) -> bytes:
    """One instruction. *yes* and *no* are how many of the next ones a test skips."""
    return struct.pack("=HBBI", code, yes, no, value)
