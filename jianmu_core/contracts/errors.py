"""Every error that Jianmu raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

ANYWHERE = "*"
"""Starts a `ConfigError.path` whose section is not known."""


class JianmuError(Exception):
    """The base of all of Jianmu's errors. Its text is written for the user."""


class ConfigError(JianmuError, ValueError):
    """An option, an argument or `jianmu.yaml` is wrong. `path` is the keys that lead to it."""

    def __init__(self, message: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


class UnknownNameError(ConfigError, LookupError):
    """A role, agent, store, plugin or other name does not exist."""


class PluginError(JianmuError):
    """A plugin could not be loaded, or one of its hooks failed."""


class UnstorableError(JianmuError, ValueError, TypeError):
    """A value has no stored form."""


class LimitError(JianmuError, ValueError):
    """A stated limit of size, nesting or count was passed."""


class MailboxFullError(LimitError):
    """A mailbox is full and nothing can make room, because its agent is stepped by hand."""


class AskError(JianmuError):
    """An `ask` ended without a reply."""


class AskTimeoutError(AskError, TimeoutError):
    """No reply came in time."""


class AskCycleError(AskError):
    """The agents in a cycle of asks would wait for each other for ever."""


class NoReplyError(AskError):
    """The agent was done with the request and had not replied."""


class DeadLetterError(AskError):
    """The request could not be handled, and became a dead letter."""


class RunFailedError(JianmuError):
    """The agent failed or was killed, or its run ended in FAILURE."""


class StalledError(JianmuError):
    """The awaited work is parked, and nothing is left that could wake it."""


class WaitTimeoutError(JianmuError, TimeoutError):
    """A wait for idleness or for mail ran out of time."""


class StateConflictError(JianmuError):
    """A node wrote a state key from a value that has changed since, so a write would be lost."""

    def __init__(self, message: str, raced: bool = False) -> None:
        super().__init__(message)
        self.raced = raced
        """Someone else made the change, so running the node again can mend it."""


class CallRefusedError(JianmuError):
    """A `ctx` call was made from a place where it cannot be recorded."""


class EffectError(JianmuError):
    """An effect or tool failed, or was cut short."""


class ApprovalDeniedError(EffectError):
    """A call that waited for approval was denied."""


class ToolArgumentError(JianmuError, ValueError):
    """The arguments of a tool call do not fit the tool, so it was not run."""


class ModelError(JianmuError):
    """A model call failed in a way that may pass."""


class HaltError(JianmuError):
    """Trying again cannot help. The agent is held at its node, with its mail."""


class SetupError(HaltError):
    """Something outside the team must be fixed, such as a key, a URL or a missing role."""


class ReplayError(HaltError):
    """A node that started again has diverged: it did not do what its record says that it did."""


class BudgetExceededError(HaltError):
    """The agent or one of its ancestors has spent its budget."""

    def __init__(self, message: str, agent_id: str | None = None) -> None:
        super().__init__(message)
        self.agent_id = agent_id


class NotAllowedError(JianmuError):
    """A model asked for something that its agent may not do."""


class CapExceededError(NotAllowedError):
    """A model's spawn or send passed a cap on depth, descendants or chain length."""


class StoreError(JianmuError):
    """The store could not be read or written."""


class SessionOwnedError(StoreError):
    """Another runtime has the session open."""


class OwnershipLostError(StoreError):
    """This runtime no longer owns its session, so its commits are rejected."""


class FormatError(StoreError, ValueError):
    """Stored data is corrupt, foreign or from a newer release."""


class ClosedError(JianmuError):
    """The runtime was closed, or a snapshot replaced its session."""


_CHOICES_SHOWN = 20
_CHOICES_COMPARED = 1000


def unknown_name(
    kind: str, name: object, choices: Iterable[str], hint: str = ""
) -> UnknownNameError:
    """Build the error for a mistyped name: what was asked for, what exists, and a guess."""
    import difflib

    known = sorted(islice(choices, _CHOICES_COMPARED))
    listed = ", ".join(known[:_CHOICES_SHOWN]) or "none"
    if len(known) > _CHOICES_SHOWN:
        listed += " and more"
    text = f"No {kind} named {name!r}. Valid choices: {listed}."
    if guesses := difflib.get_close_matches(str(name)[:200], known, n=1):
        text += f" Did you mean {guesses[0]!r}?"
    return UnknownNameError(f"{text} {hint}".strip())
