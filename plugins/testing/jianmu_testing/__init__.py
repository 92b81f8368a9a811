"""Contract suites, a scripted model and crash simulation for Jianmu.

pytest imports this package in every run, so each name is loaded only when it is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_testing.contracts.checkpointer import CheckpointerContract
    from jianmu_testing.contracts.durable_store import DurableStoreContract
    from jianmu_testing.contracts.rules import BrokenRuleError
    from jianmu_testing.contracts.store import StoreContract
    from jianmu_testing.scripted import ScriptedModel, ScriptError, call

_MODULES = {
    "BrokenRuleError": "contracts.rules",
    "CheckpointerContract": "contracts.checkpointer",
    "DurableStoreContract": "contracts.durable_store",
    "ScriptError": "scripted",
    "ScriptedModel": "scripted",
    "StoreContract": "contracts.store",
    "call": "scripted",
}

__all__ = [
    "BrokenRuleError",
    "CheckpointerContract",
    "DurableStoreContract",
    "ScriptError",
    "ScriptedModel",
    "StoreContract",
    "call",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
