"""The errors of a sandbox."""

from jianmu_core import JianmuError, NotAllowedError


class SandboxError(JianmuError):
    """A file could not be read or written, or a command could not be started."""


class OutsideSandboxError(SandboxError, NotAllowedError):
    """A path, an action or a child's settings go beyond what the sandbox allows."""


class UnsafeFolderError(OutsideSandboxError):
    """A workspace, a mount or a skill's folder holds something that agents must not reach."""


class NotUtf8Error(SandboxError):
    """A file that was to be read or edited as text is in another encoding, or is binary."""


class NoIsolationError(SandboxError):
    """This machine cannot isolate a command, so the command was not run."""
