"""The real store with its commits noted in the ledger, and ways to break them on purpose.

Each broken commit is harmless until the process dies.
"""

from jianmu_core.stores import Batch
from tests.support.trees import Interposed


class Sound(Interposed):
    def __init__(self, store, ledger):
        super().__init__(store)
        self._ledger = ledger

    async def commit(self, batch, apply):
        for part in self.parts(batch):
            self._ledger.note("commit")
            await apply(part)
            self._ledger.note("committed")

    def parts(self, batch):
        return [batch]


def _only(batch, keep):
    writes = {key: value for key, value in batch.writes.items() if keep(key, value)}
    return Batch(batch.cleared, writes, batch.wake_at)


class Torn(Sound):
    """Commits mail in a second transaction."""

    def parts(self, batch):
        mail = {key: value for key, value in batch.writes.items() if "/mail/" in key}
        return [_only(batch, lambda key, _: key not in mail), Batch([], mail, batch.wake_at)]


class KeepsHandledMail(Sound):
    def parts(self, batch):
        return [_only(batch, lambda key, value: "/mail/" not in key or value is not None)]


class DropsCallRecords(Sound):
    def parts(self, batch):
        return [_only(batch, lambda key, _: "/call/" not in key)]


class AnswersEarly(Sound):
    """Reports a batch as durable, and applies it with the next."""

    _held = ()

    def parts(self, batch):
        earlier, self._held = self._held, [batch]
        return earlier


BROKEN = {
    "torn": Torn,
    "keeps-handled-mail": KeepsHandledMail,
    "drops-call-records": DropsCallRecords,
    "answers-early": AnswersEarly,
}
