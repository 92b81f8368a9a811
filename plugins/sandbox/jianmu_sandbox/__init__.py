"""File and command tools that stay inside one workspace."""

from typing import TYPE_CHECKING

from jianmu_core import lazy_names

if TYPE_CHECKING:
    from jianmu_sandbox.commands import CommandResult
    from jianmu_sandbox.errors import (
        NoIsolationError,
        NotUtf8Error,
        OutsideSandboxError,
        SandboxError,
        UnsafeFolderError,
    )
    from jianmu_sandbox.policy import Policy
    from jianmu_sandbox.sandbox import Sandbox
    from jianmu_sandbox.spec import SandboxSpec

__all__ = [
    "CommandResult",
    "NoIsolationError",
    "NotUtf8Error",
    "OutsideSandboxError",
    "Policy",
    "Sandbox",
    "SandboxError",
    "SandboxSpec",
    "UnsafeFolderError",
]

_MODULES = {
    "CommandResult": "commands",
    "NoIsolationError": "errors",
    "NotUtf8Error": "errors",
    "OutsideSandboxError": "errors",
    "Policy": "policy",
    "Sandbox": "sandbox",
    "SandboxError": "errors",
    "SandboxSpec": "spec",
    "UnsafeFolderError": "errors",
}

__getattr__ = lazy_names(__name__, _MODULES)
