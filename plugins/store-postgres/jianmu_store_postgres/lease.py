"""A process's right to own sessions.

One lease covers all the sessions of a store object. It has two connections: the keeper renews it
and listens, and the writer makes every change of an owner, in order. If either breaks, the lease
is over for good and its sessions are lost. So no commit is ever sent twice, and one that is
delayed in the network carries the id of a lease that the server no longer knows.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import Protocol

from jianmu_core import OwnershipLostError, StoreError
from jianmu_store_postgres.address import Address
from jianmu_store_postgres.connections import Connection
from jianmu_store_postgres.writer import Writer

_RENEWALS_PER_LEASE = 4


class Tenant(Protocol):
    """An owned session, as its lease sees it."""

    def ring(self) -> None:
        """A command was queued."""

    def lose(self) -> None:
        """The lease has ended."""


class Lease:
    """Begins when made. *on_work* is called when a session may need a worker, and at the end."""

    def __init__(self, address: Address, on_work: Callable[[], None]) -> None:
        self.id = secrets.randbits(62) + 1
        self.tenants: dict[str, Tenant] = {}
        self.lock = threading.RLock()
        self._address = address
        self._on_work = on_work
        self._why_ended: str | None = None
        with contextlib.ExitStack() as undo:
            self._keeper = undo.enter_context(contextlib.closing(Connection(address)))
            connection = undo.enter_context(contextlib.closing(Connection(address)))
            self._valid_until = time.monotonic() + address.lease
            self._keeper.query("SELECT begin_lease($1, $2)", self.id, address.lease)
            self.writer = Writer(connection, self.id, self.end)
            undo.pop_all()
        self._thread = threading.Thread(target=self._keep, name="jianmu-lease", daemon=True)
        self._thread.start()

    def has_ended(self) -> bool:
        """Whether it is over. A process that thaws learns so here, without asking the server."""
        if self._why_ended is None and time.monotonic() >= self._valid_until:
            self.end(f"{self._address.label}: no renewal in {self._address.lease:g} s.")
        return self._why_ended is not None

    def lost_error(self, session_id: str) -> OwnershipLostError:
        """The error for using a session after the end."""
        return OwnershipLostError(
            f"This process no longer owns session {session_id!r}. {self._why_ended} "
            "What was committed is safe, and the next owner carries on from there."
        )

    def _keep(self) -> None:
        seconds = self._address.lease
        try:
            while True:
                for note in self._keeper.notifications(seconds / _RENEWALS_PER_LEASE):
                    if note.channel == self._address.schema:
                        self._on_work()
                    elif (tenant := self.tenants.get(note.payload)) is not None:
                        tenant.ring()
                # Counted from before the server's own count starts, so it ends here first.
                asked_at = time.monotonic()
                self._keeper.query(
                    "SELECT renew_lease($1, $2), reap($1)",
                    self.id,
                    seconds,
                    deadline=self._valid_until,
                )
                self._valid_until = asked_at + seconds
        except Exception as error:
            self.end(str(error))
        finally:
            self._keeper.close()

    def end(self, why: str) -> None:
        """Stop every session, and only then let the server know by hanging up."""
        with self.lock:
            if self._why_ended is not None:
                return
            self._why_ended = why
            tenants, self.tenants = self.tenants, {}
        try:
            for tenant in tenants.values():
                tenant.lose()
        finally:
            self.writer.stop(why)
            self._keeper.cut()
        self._on_work()

    def close(self) -> None:
        """Let the commits that are queued land, and hand every session over."""
        with self.lock:
            self.tenants.clear()
        with contextlib.suppress(StoreError):
            self.writer.call("SELECT retire($1)").result()
        self.end("Its store was closed.")
        self._thread.join()
        self.writer.join()
