"""Deciding whether a policy's folders are safe to give to an agent."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from jianmu_sandbox.guarded import check_git
from jianmu_sandbox.policy import Policy
from jianmu_sandbox.private import Private, check_holds_no_code


def check_folders(policy: Policy, private: Private) -> None:
    """What must hold at each use, since links and repositories come and go."""
    for what, folder in _folders(policy):
        private.check(what, folder)
    check_git(f"workspace {policy.workspace}", policy)


def check_new(policy: Policy, private: Private, own: Path, parent: Policy | None = None) -> None:
    """What must hold when an agent gets *policy*. *own* is its session's default workspace."""
    if not policy.enabled:
        return
    check_folders(policy, private)
    inherited = () if parent is None else (parent.workspace, *parent.mounts)
    for what, folder in _folders(policy):
        if folder not in inherited:
            private.check_not_anothers(what, folder, own)
    # A child's is inside one that passed, and only agents put code in the session's own.
    if not (policy.read_only or parent or policy.workspace.is_relative_to(own)):
        check_holds_no_code(f"workspace {policy.workspace}", policy.workspace)


def _folders(policy: Policy) -> Iterator[tuple[str, Path]]:
    yield f"workspace {policy.workspace}", policy.workspace
    for mount in policy.mounts:
        yield f"mount {mount}", mount
