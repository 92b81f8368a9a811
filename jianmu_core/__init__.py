"""Jianmu: durable teams of agents. Each agent is a behaviour tree with a mailbox.

Everything that programs and plugins may use is importable from here, or from `config`, `stores`,
`providers`, `worker` and `cli.kit`.
"""

from jianmu_core.api.client import Client, connect
from jianmu_core.api.runtime import AgentRuntime
from jianmu_core.api.team import AgentTeam
from jianmu_core.contracts.checks import check_count, check_seconds
from jianmu_core.contracts.errors import (
    ANYWHERE,
    ApprovalDeniedError,
    AskCycleError,
    AskError,
    AskTimeoutError,
    BudgetExceededError,
    CallRefusedError,
    CapExceededError,
    ClosedError,
    ConfigError,
    DeadLetterError,
    EffectError,
    FormatError,
    HaltError,
    JianmuError,
    LimitError,
    MailboxFullError,
    ModelError,
    NoReplyError,
    NotAllowedError,
    OwnershipLostError,
    PluginError,
    ReplayError,
    RunFailedError,
    SessionOwnedError,
    SetupError,
    StalledError,
    StateConflictError,
    StoreError,
    ToolArgumentError,
    UnknownNameError,
    UnstorableError,
    WaitTimeoutError,
    unknown_name,
)
from jianmu_core.contracts.events import EVENT_TYPES, AgentEvent
from jianmu_core.contracts.explain import Explanation, Wait
from jianmu_core.contracts.failures import describe_error
from jianmu_core.contracts.messages import (
    RUNTIME,
    USER,
    DeadLetter,
    Message,
    MessageEnvelope,
    ToolCall,
)
from jianmu_core.contracts.middleware import (
    CallOrigin,
    ContextBuilder,
    EventSink,
    Middleware,
    ModelInvocation,
    ToolInvocation,
)
from jianmu_core.contracts.models import (
    ModelClient,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    StreamingModelClient,
    Usage,
    image_part,
    is_parts,
    text_part,
)
from jianmu_core.contracts.profiles import (
    AgentProfile,
    AgentRole,
    AgentRuntimeProtocol,
    AgentStatus,
    BudgetSpec,
    Constraints,
    SpawnOptions,
)
from jianmu_core.contracts.stores import (
    CheckpointerProtocol,
    EnvelopeStoreProtocol,
    MessageStore,
    checked_store,
)
from jianmu_core.contracts.tools import Approval, Tool, ToolContext, ToolProvider, ToolSet
from jianmu_core.contracts.values import MAX_VALUE_SIZE, json_value
from jianmu_core.extensions.hookspecs import hookimpl
from jianmu_core.extensions.lazy import lazy_names
from jianmu_core.extensions.options import Options, RuntimeOptions
from jianmu_core.extensions.parts import AgentTeamDefaults
from jianmu_core.extensions.plugins import PluginInfo, Plugins, discover, open_store
from jianmu_core.extensions.roles import checked_role
from jianmu_core.extensions.telemetry import TelemetryHub
from jianmu_core.extensions.tools import tool
from jianmu_core.runtime.calls.access import TeamAccess
from jianmu_core.runtime.engine.observer import WAITING_LOGGER
from jianmu_core.runtime.outside.jobs import RunResult
from jianmu_core.runtime.outside.liveness import Activity
from jianmu_core.storage.events import InMemoryEventBus, RuntimeEvent, RuntimeEventBus
from jianmu_core.storage.reading import AgentInfo, NodeInfo
from jianmu_core.tree.actions import SendMessage, SpawnAgent
from jianmu_core.tree.context import RunContext
from jianmu_core.tree.nodes import AsyncBehaviour, AsyncNode, Node, Status
from jianmu_core.tree.replay.call import CallOutcome
from jianmu_core.tree.roles import FunctionalRole, FunctionRole, role
from jianmu_core.tree.runner import ReactiveRunner
from jianmu_core.tree.runtime_view import AgentHost, RuntimeView
from jianmu_core.tree.state.manager import StateManager
from jianmu_core.tree.state.schema import Action
from jianmu_core.tree.waiting import WaitForever, WaitMessage
from jianmu_core.version import __version__

__all__ = [
    "ANYWHERE",
    "EVENT_TYPES",
    "MAX_VALUE_SIZE",
    "RUNTIME",
    "USER",
    "WAITING_LOGGER",
    "Action",
    "Activity",
    "AgentEvent",
    "AgentHost",
    "AgentInfo",
    "AgentProfile",
    "AgentRole",
    "AgentRuntime",
    "AgentRuntimeProtocol",
    "AgentStatus",
    "AgentTeam",
    "AgentTeamDefaults",
    "Approval",
    "ApprovalDeniedError",
    "AskCycleError",
    "AskError",
    "AskTimeoutError",
    "AsyncBehaviour",
    "AsyncNode",
    "BudgetExceededError",
    "BudgetSpec",
    "CallOrigin",
    "CallOutcome",
    "CallRefusedError",
    "CapExceededError",
    "CheckpointerProtocol",
    "Client",
    "ClosedError",
    "ConfigError",
    "Constraints",
    "ContextBuilder",
    "DeadLetter",
    "DeadLetterError",
    "EffectError",
    "EnvelopeStoreProtocol",
    "EventSink",
    "Explanation",
    "FormatError",
    "FunctionRole",
    "FunctionalRole",
    "HaltError",
    "InMemoryEventBus",
    "JianmuError",
    "LimitError",
    "MailboxFullError",
    "Message",
    "MessageEnvelope",
    "MessageStore",
    "Middleware",
    "ModelClient",
    "ModelDelta",
    "ModelError",
    "ModelInvocation",
    "ModelRequest",
    "ModelResponse",
    "NoReplyError",
    "Node",
    "NodeInfo",
    "NotAllowedError",
    "Options",
    "OwnershipLostError",
    "PluginError",
    "PluginInfo",
    "Plugins",
    "ReactiveRunner",
    "ReplayError",
    "RunContext",
    "RunFailedError",
    "RunResult",
    "RuntimeEvent",
    "RuntimeEventBus",
    "RuntimeOptions",
    "RuntimeView",
    "SendMessage",
    "SessionOwnedError",
    "SetupError",
    "SpawnAgent",
    "SpawnOptions",
    "StalledError",
    "StateConflictError",
    "StateManager",
    "Status",
    "StoreError",
    "StreamingModelClient",
    "TeamAccess",
    "TelemetryHub",
    "Tool",
    "ToolArgumentError",
    "ToolCall",
    "ToolContext",
    "ToolInvocation",
    "ToolProvider",
    "ToolSet",
    "UnknownNameError",
    "UnstorableError",
    "Usage",
    "Wait",
    "WaitForever",
    "WaitMessage",
    "WaitTimeoutError",
    "__version__",
    "check_count",
    "check_seconds",
    "checked_role",
    "checked_store",
    "connect",
    "describe_error",
    "discover",
    "hookimpl",
    "image_part",
    "is_parts",
    "json_value",
    "lazy_names",
    "open_store",
    "role",
    "text_part",
    "tool",
    "unknown_name",
]
