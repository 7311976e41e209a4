"""Stops all tasks and timers of one simulated process while the clock goes on, as SIGSTOP or a frozen machine does."""

import asyncio
from contextvars import Context, ContextVar, copy_context

from tests.unit.kube.virtual_time import VirtualTimeLoop

_PROCESS = ContextVar("process", default=None)


def start_as(process, coroutine):
    """The task belongs to this process, and so does each task that it starts."""
    context = copy_context()
    context.run(_PROCESS.set, process)
    return asyncio.create_task(coroutine, context=context)


def later_elsewhere(seconds, action, *args):
    """For what a process has set going in the API server or the driver. That goes on without it."""
    asyncio.get_running_loop().call_later(seconds, action, *args, context=Context())


class PausingLoop(VirtualTimeLoop):
    """A task takes each step through `call_soon`, so holding those calls back pauses it."""

    def __init__(self):
        super().__init__()
        self._held = {}  # By process.

    def pause(self, process):
        self._held.setdefault(process, [])

    def resume(self, process):
        for callback, args, context in self._held.pop(process, ()):
            self.call_soon(callback, *args, context=context)

    def call_soon(self, callback, *args, context=None):
        if self._held and context is not None and context.get(_PROCESS) in self._held:
            self._held[context[_PROCESS]].append((callback, args, context))
            return None
        return super().call_soon(callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        process = _PROCESS.get() if context is None else context.get(_PROCESS)
        if process is None:
            return super().call_at(when, callback, *args, context=context)

        def fire():
            if process in self._held:
                self._held[process].append((fire, (), copy_context()))
            elif not timer.cancelled() and not process.task.done():
                callback(*args)

        timer = super().call_at(when, fire, context=context)
        return timer
