"""Contract suites, a scripted model and crash simulation for Jianmu.

pytest imports this package in every run, so each name is loaded only when it is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_testing.contracts.checkpointer import CheckpointerContract
    from jianmu_testing.contracts.context_builder import ContextBuilderContract
    from jianmu_testing.contracts.durable_store import DurableStoreContract
    from jianmu_testing.contracts.event_sink import EventSinkContract
    from jianmu_testing.contracts.model_client import ModelClientContract
    from jianmu_testing.contracts.role import RoleContract
    from jianmu_testing.contracts.rules import BrokenRuleError
    from jianmu_testing.contracts.store import StoreContract
    from jianmu_testing.contracts.tool_provider import ToolProviderContract
    from jianmu_testing.recording import RecordedModel
    from jianmu_testing.scripted import ScriptedModel, ScriptError, call
    from jianmu_testing.simulation.search import SimulationError, SimulationSummary, simulate

_MODULES = {
    "BrokenRuleError": "contracts.rules",
    "CheckpointerContract": "contracts.checkpointer",
    "ContextBuilderContract": "contracts.context_builder",
    "DurableStoreContract": "contracts.durable_store",
    "EventSinkContract": "contracts.event_sink",
    "ModelClientContract": "contracts.model_client",
    "RecordedModel": "recording",
    "RoleContract": "contracts.role",
    "ScriptError": "scripted",
    "ScriptedModel": "scripted",
    "SimulationError": "simulation.search",
    "SimulationSummary": "simulation.search",
    "StoreContract": "contracts.store",
    "ToolProviderContract": "contracts.tool_provider",
    "call": "scripted",
    "simulate": "simulation.search",
}

__all__ = [
    "BrokenRuleError",
    "CheckpointerContract",
    "ContextBuilderContract",
    "DurableStoreContract",
    "EventSinkContract",
    "ModelClientContract",
    "RecordedModel",
    "RoleContract",
    "ScriptError",
    "ScriptedModel",
    "SimulationError",
    "SimulationSummary",
    "StoreContract",
    "ToolProviderContract",
    "call",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
