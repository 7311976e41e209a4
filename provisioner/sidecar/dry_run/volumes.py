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
        elif new.handle:
            log.info("PV %s: would delete it and its disk %s%s", name, new.handle, self._conditions(name, new.handle))
        else:
            log.warning("PV %s: would keep it, because it names no disk of this driver", name)
            return
        ACTIONS.labels(_LABELS[task]).inc()

    def _conditions(self, name: str, handle: str) -> str:
        text = ""
        if attachments := self._informers.attachments_by_volume.get(name):
            text += f", once VolumeAttachment {attachments[0]} is gone"
        if others := [other for other in self._informers.volumes_by_handle.get(handle, ()) if other != name]:
            text += f", unless PV {others[0]} still needs that disk"
        return text
