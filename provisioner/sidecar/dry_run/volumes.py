"""Says what the sidecar would do to PVs. It goes by the cache alone, as the other sidecar deletes them at once."""

import logging

from provisioner.sidecar.dry_run.metrics import ACTIONS
from provisioner.sidecar.informers import Informers
from provisioner.volumes.records import Action, VolumeRecord

log = logging.getLogger(__name__)
_LABELS = {Action.DELETE: "delete", Action.PROTECT: "add_finalizer", Action.UNPROTECT: "remove_finalizer"}


class VolumeReporter:
    def __init__(self, informers: Informers) -> None:
        self._informers = informers
        for label in _LABELS.values():
            ACTIONS.labels(label)

    def start(self) -> None:
        """Call it once the PVs and the attachments are known."""
        for name, record in self._informers.volumes.items.items():
            self._changed(name, None, record)
        self._informers.volumes.listeners.append(self._changed)

    def _changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        if new is None or new.action is None:
            return
        task = new.action.task
        if old and old.action and old.action.task is task:
            return
        if task is not Action.DELETE:
            log.info("PV %s: would %s", name, task.value)
        elif blocker := self._informers.volume_index.deletion_blocker(name, new.handle):
            log.info("PV %s: would not delete it yet. %s", name, blocker.cause)
            if not blocker.node:
                return
        else:
            log.info("PV %s: would delete it and its disk %s", name, new.handle)
        ACTIONS.labels(_LABELS[task]).inc()
