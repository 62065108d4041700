"""What the contexts of all languages have in common."""

import abc
import asyncio
import json
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Event = dict[str, Any]
Send = Callable[[Event], Awaitable[None]]

# After this long, code that ignores an interrupt loses its process and its state.
INTERRUPT_SECONDS = 30


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def sandbox_env() -> dict[str, str]:
    """Asks the guest agent for the sandbox's variables, which a template cannot know."""
    with socket.socket(socket.AF_UNIX) as agent:
        try:
            agent.connect("\0kiln/env")
        except ConnectionRefusedError:  # outside a sandbox
            return {}
        return json.load(agent.makefile("rb")) or {}


@dataclass
class Cell:
    code: str
    # For this cell alone.
    env: dict[str, str]
    # Set for a process's first cell in this sandbox. The process may have been cloned
    # from another's, so it must take these variables and reseed its generators.
    sandbox_env: dict[str, str] | None


class Died(Exception):
    """A context's process has ended."""


class Context(abc.ABC):
    """A process that keeps state between cells, and runs one at a time."""

    def __init__(self, context_id: str, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = context_id, language, cwd
        self._turn = asyncio.Lock()
        self._started = self._closed = False
        self._boot_id = ""

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    async def kill(self) -> None:
        """Ends the process, if there is one. A run under way then raises Died."""

    @abc.abstractmethod
    async def release(self) -> None:
        """Frees what start took. No run is under way."""

    @abc.abstractmethod
    async def interrupt(self) -> None: ...

    @abc.abstractmethod
    async def run(self, cell: Cell, send: Send) -> None: ...

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def restart(self) -> None:
        await self.kill()
        async with self._turn:
            await self._stop()
            await self._ensure_started()

    async def close(self) -> None:
        self._closed = True
        await self.kill()
        async with self._turn:
            await self._stop()

    async def execute(self, code: str, env: dict[str, str], send: Send, abandoned: asyncio.Event) -> None:
        async with self._turn:
            watch = None
            try:
                await self._ensure_started()
                if abandoned.is_set():
                    return
                boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
                cell = Cell(code, env, sandbox_env() if boot_id != self._boot_id else None)
                self._boot_id = boot_id
                watch = asyncio.create_task(self._interrupt_when(abandoned))
                await self.run(cell, send)
            except Died as cause:
                await self._stop()
                await send(error("ContextEnded", f"{cause}, and the context's state is lost"))
            finally:
                if watch:
                    watch.cancel()

    async def _interrupt_when(self, abandoned: asyncio.Event) -> None:
        await abandoned.wait()
        # One that comes before the cell has begun is lost, so it is repeated.
        for _ in range(3):
            await self.interrupt()
            await asyncio.sleep(INTERRUPT_SECONDS / 3)
        await self.kill()

    async def _ensure_started(self) -> None:
        if self._closed:
            raise Died("it has been removed")
        if not self._started:
            self._started, self._boot_id = True, ""
            try:
                await self.start()
            except (OSError, RuntimeError) as cause:
                raise Died(f"its process did not start: {cause}") from cause

    async def _stop(self) -> None:
        if self._started:
            self._started = False
            await self.kill()
            await self.release()
