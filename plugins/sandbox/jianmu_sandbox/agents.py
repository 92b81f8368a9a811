"""The policies of a runtime's agents, which are kept in their profiles."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jianmu_core import AgentProfile, ConfigError
from jianmu_sandbox.admission import check_new
from jianmu_sandbox.errors import UnsafeFolderError
from jianmu_sandbox.policy import Policy, default_workspace
from jianmu_sandbox.private import Private
from jianmu_sandbox.spec import read_spec

METADATA_KEY = "jianmu_sandbox"


def stored_policy(runtime: Any, profile: AgentProfile) -> dict[str, Any]:
    """An agent's policy as JSON. It is empty if the agent has no sandbox.

    It is worked out when the agent is spawned and kept in its profile. So the parent's policy
    already holds those of all ancestors, and killing an ancestor widens nothing.
    """
    given = (profile.metadata.get("constraints") or {}).get("sandbox")
    if given is None:
        return {}
    kept = profile.metadata.get(METADATA_KEY)
    # Metadata that was copied from another agent does not count.
    if kept is None or kept.get("agent_id") != profile.id:
        base, parent = base_dir(runtime), None
        if profile.parent_id is not None:
            inherited = stored_policy(runtime, runtime.get_profile(profile.parent_id))
            parent = Policy.from_json(inherited, base) if inherited else None
        spec = read_spec(given, "sandbox")
        policy = Policy.of(spec, base, runtime.session_id, parent, runtime.session_uid)
        own = default_workspace(base, runtime.session_id, runtime.session_uid)
        check_new(policy, private_of(runtime), own, parent)
        project = base if runtime.options.project_dir else None
        kept = {"agent_id": profile.id, "policy": policy.to_json(project)}
        profile.metadata[METADATA_KEY] = kept
    return kept["policy"]  # type: ignore[no-any-return]


def rights_of(runtime: Any, profile: AgentProfile) -> dict[str, Any]:
    """As much of the policy as decides an agent's tools.

    Roles are checked with profiles of agents that do not exist, which must open no session.
    """
    if profile.parent_id is not None or METADATA_KEY in profile.metadata:
        return stored_policy(runtime, profile)
    spec = read_spec(profile.metadata["constraints"]["sandbox"], "sandbox")
    return Policy.of(spec, base_dir(runtime), runtime.session_id, None).to_json(None)


def base_dir(runtime: Any) -> Path:
    """The folder that relative paths start from."""
    return Path(runtime.options.project_dir or ".").resolve()


def private_of(runtime: Any) -> Private:
    """What the runtime's sandboxes must not show."""
    options = runtime.options
    # The open store knows its real path, and its URL knows the links that lead there.
    return Private.of(base_dir(runtime), options.store, runtime.store, options.checkpointer)


def check_role(runtime: Any, name: str, given: Any) -> None:
    """Find a mistake in a role's sandbox while the runtime is being made, with no open store."""
    path = ("roles", name, "sandbox")
    base, options = base_dir(runtime), runtime.options
    policy = Policy.of(read_spec(given, *path), base, runtime.session_id, None)
    own = default_workspace(base, runtime.session_id, None)
    try:
        check_new(policy, Private.of(base, options.store, options.checkpointer), own)
    except UnsafeFolderError as error:
        raise ConfigError(str(error), path) from None
