"""A process that takes cells from a socket, and answers each with one line."""

import abc
import asyncio
import codecs
import contextlib
import os
import signal
import socket

from context import Context, Died, Send, output


class PipedContext(Context):
    _process: asyncio.subprocess.Process | None = None

    @abc.abstractmethod
    def command(self, control: int) -> list[str]:
        """The program and its arguments. control is the descriptor of its socket."""

    async def start(self) -> None:
        self._count = 0
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self._outputs = {name: ends[0] for name, ends in pipes.items()}
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self.command(theirs.fileno()),
                cwd=self.cwd,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=pipes["stdout"][1],
                stderr=pipes["stderr"][1],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            theirs.close()
            for ours, other in pipes.values():
                os.set_blocking(ours, False)
                os.close(other)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    async def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def release(self) -> None:
        self._control.close()
        for pipe in self._outputs.values():
            os.close(pipe)

    async def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    async def ask(self, request: bytes, send: Send) -> bytes:
        """Relays the process's output until it answers."""
        self._count += 1
        await send({"type": "number_of_executions", "execution_count": self._count})
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.suppress(ConnectionError):  # which the wait will show
            await loop.sock_sendall(self._control, request)
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._outputs}
        watched = [self._control.fileno(), *self._outputs.values()]
        answer = bytearray()
        while True:
            ended = False
            try:
                part = self._control.recv(1 << 16)
                answer += part
                ended = not part
            except BlockingIOError:
                pass
            except ConnectionError:
                ended = True
            # After the answer, so that all output from before it is sent. One read empties a pipe.
            for name, pipe in self._outputs.items():
                with contextlib.suppress(BlockingIOError):
                    if data := os.read(pipe, 1 << 20):
                        await send(output(name, decoders[name].decode(data)))
                    elif pipe in watched:
                        watched.remove(pipe)
            if answer.endswith(b"\n"):
                return bytes(answer.strip())
            if ended:
                raise Died("its process has exited")
            ready.clear()
            for descriptor in watched:
                loop.add_reader(descriptor, ready.set)
            await ready.wait()
            for descriptor in watched:
                loop.remove_reader(descriptor)
