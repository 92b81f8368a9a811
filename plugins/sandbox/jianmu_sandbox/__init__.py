"""File and command tools that stay inside one workspace."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_sandbox.commands import CommandResult
    from jianmu_sandbox.errors import NoIsolationError, OutsideSandboxError, SandboxError
    from jianmu_sandbox.policy import Policy
    from jianmu_sandbox.sandbox import Sandbox
    from jianmu_sandbox.spec import SandboxSpec

__all__ = [
    "CommandResult",
    "NoIsolationError",
    "OutsideSandboxError",
    "Policy",
    "Sandbox",
    "SandboxError",
    "SandboxSpec",
]

# Every runtime imports this package, so its modules load only when they are used.
_MODULES = {
    "CommandResult": "commands",
    "NoIsolationError": "errors",
    "OutsideSandboxError": "errors",
    "Policy": "policy",
    "Sandbox": "sandbox",
    "SandboxError": "errors",
    "SandboxSpec": "spec",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
