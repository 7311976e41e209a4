"""The mock driver inside the test process, with a record of its calls."""

import threading

from csi_provisioner_drivers.mock import Config, MockDriver

from provisioner.devcluster.waiting import eventually


class Hold:
    """Blocks the calls of one method, before or after they do their work, until `release`."""

    def __init__(self, method, after):
        self.method, self.after = method, after
        self._reached, self._released = [], threading.Event()

    def wait(self, count=1):
        """The requests that it has blocked, once there are this many."""
        eventually(lambda: len(self._reached) >= count, what=f"{count} held {self.method} call(s)")
        return list(self._reached)

    def release(self):
        self._released.set()

    def block(self, method, request, after):
        if (method, after) == (self.method, self.after) and not self._released.is_set():
            self._reached.append(request)
            self._released.wait()


class RecordingDriver(MockDriver):
    def __init__(self, socket, **config):
        super().__init__(Config(**config))
        self.socket = socket
        self._calls, self._holds = [], []

    def start(self, path=None):
        super().start(path or self.socket)
        return self

    def close(self):
        self.stop()
        for hold in self._holds:
            hold.release()

    def calls(self, method):
        """The requests that have arrived for this method, oldest first, whatever came of them."""
        return [request for name, request in list(self._calls) if name == method]

    def methods(self):
        """The names of all the methods that have been called."""
        return {name for name, _ in list(self._calls)}

    def wait_for(self, method, count=1, timeout=30):
        """The same, once there are this many."""
        eventually(lambda: len(self.calls(method)) >= count, timeout, f"{count} {method} call(s)")
        return self.calls(method)

    def hold(self, method, *, after=False):
        self._holds.append(Hold(method, after))
        return self._holds[-1]

    @property
    def hook(self):
        """The server sees the recorder; a hook that a test assigns runs inside it."""
        return self._record

    @hook.setter
    def hook(self, hook):
        self._tests_hook = hook

    def _record(self, method, request, proceed):
        self._calls.append((method, request))
        for hold in self._holds:
            hold.block(method, request, after=False)
        reply = self._tests_hook(method, request, proceed) if self._tests_hook else proceed()
        for hold in self._holds:
            hold.block(method, request, after=True)
        return reply
