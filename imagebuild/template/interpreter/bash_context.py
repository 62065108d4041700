"""Bash, as one shell that lasts."""

import asyncio
import codecs
import contextlib
import os
import shlex
import signal
import socket
import tempfile

from context import Cell, Context, Died, Send, error, output

# The shell reads each command from a socket, and writes the status back to it.
LOOP = """
trap 'return 130 2>/dev/null' INT
while IFS= read -r -d '' -u {fd} kiln_command; do
    eval "$kiln_command" {fd}<&-
    echo $? >&{fd}
done
"""


def assignments(env: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items() if name.isidentifier())


class BashContext(Context):
    _shell: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        self._count = 0
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self._outputs = {name: ends[0] for name, ends in pipes.items()}
        try:
            self._shell = await asyncio.create_subprocess_exec(
                *("/bin/bash", "-c", LOOP.format(fd=theirs.fileno()), "bash"),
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
        if self._shell and self._shell.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, number)

    async def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def release(self) -> None:
        self._control.close()
        for pipe in self._outputs.values():
            os.close(pipe)

    async def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    async def run(self, cell: Cell, send: Send) -> None:
        self._count += 1
        await send({"type": "number_of_executions", "execution_count": self._count})
        command = ""
        if cell.sandbox_env is not None:
            command = f"export HOME {assignments(cell.sandbox_env)}; RANDOM=$SRANDOM; "
        with tempfile.NamedTemporaryFile("w", prefix="kiln-cell-", errors="replace") as script:
            script.write(cell.code)
            script.flush()
            command += f"{assignments(cell.env)} source {script.name}\0"
            with contextlib.suppress(ConnectionError):  # which the wait will show
                await asyncio.get_running_loop().sock_sendall(self._control, command.encode())
            status = await self._relay_until_status(send)
        if not status:
            raise Died("the shell has exited")
        if status != "0":
            await send(error("ExitStatus", status))

    async def _relay_until_status(self, send: Send) -> str:
        """Returns no status if the shell has ended."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._outputs}
        watched = [self._control.fileno(), *self._outputs.values()]
        while True:
            status = None
            try:
                status = self._control.recv(16).decode().strip()
            except BlockingIOError:
                pass
            except ConnectionError:
                status = ""
            # After the status, so that all output from before it is sent. One read empties a pipe.
            for name, pipe in self._outputs.items():
                with contextlib.suppress(BlockingIOError):
                    if data := os.read(pipe, 1 << 20):
                        await send(output(name, decoders[name].decode(data)))
                    elif pipe in watched:
                        watched.remove(pipe)
            if status is not None:
                return status
            ready.clear()
            for descriptor in watched:
                loop.add_reader(descriptor, ready.set)
            await ready.wait()
            for descriptor in watched:
                loop.remove_reader(descriptor)
