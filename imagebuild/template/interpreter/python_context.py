"""Python, on a Jupyter kernel."""

import asyncio
import contextlib
import os
import queue
import re
import signal
import site
import tempfile
from pathlib import Path
from typing import Any

from context import Cell, Context, Died, Event, Send, error, output
from jupyter_client.manager import AsyncKernelManager

# The SDKs' names for the forms of a result.
FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.kiln.table+json": "data",
    "application/vnd.kiln.chart+json": "chart",
}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")

# What this loads is in the snapshot. It leaves no names behind.
WARM_UP = """
import e2b_charts, io, matplotlib.pyplot, pandas
pandas.DataFrame({"a": [1, 2]}).plot().figure.savefig(io.BytesIO())
display(pandas.DataFrame({"a": [1]}))
del e2b_charts, io, matplotlib, pandas
"""


def translate(kind: str, content: dict[str, Any]) -> Event | None:
    if kind == "stream":
        return output(content["name"], content["text"])
    if kind == "error":
        return error(content["ename"], content["evalue"], COLOURS.sub("", "\n".join(content["traceback"])))
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind not in ("execute_result", "display_data", "update_display_data"):
        return None
    result: Event = {"type": "result", "is_main_result": kind == "execute_result"}
    for media_type, value in content["data"].items():
        if media_type in FORMS:
            result[FORMS[media_type]] = value
        else:
            result.setdefault("extra", {})[media_type] = value
    return result


class PythonContext(Context):
    _manager: Any = None

    async def start(self) -> None:
        # Python looks in this folder, where `pip install` puts things, only if it is there at the start.
        with contextlib.suppress(OSError):
            os.makedirs(site.getusersitepackages(), exist_ok=True)
        # Sockets in a private folder, since TCP ports could be public.
        self._folder = tempfile.TemporaryDirectory(prefix="kiln-kernel-")
        self._manager = AsyncKernelManager(
            transport="ipc", ip=f"{self._folder.name}/socket", connection_file=f"{self._folder.name}/kernel.json"
        )
        self._client = None
        setup = Path(__file__).with_name("in_kernel.py")
        await self._manager.start_kernel(
            cwd=self.cwd,
            env={**os.environ, "PYDEVD_DISABLE_FILE_VALIDATION": "1"},
            extra_arguments=[
                "--HistoryManager.enabled=False",
                f"--IPKernelApp.exec_lines=__import__('runpy').run_path('{setup}') and None",
            ],
        )
        self._client = self._manager.client()
        self._client.start_channels(stdin=False, hb=False)
        await self._client.wait_for_ready()

    async def kill(self) -> None:
        if self._manager and self._manager.has_kernel:
            with contextlib.suppress(ProcessLookupError):
                await self._manager.signal_kernel(signal.SIGKILL)

    async def release(self) -> None:
        if self._client:
            self._client.stop_channels()
        if self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)
        self._folder.cleanup()

    async def interrupt(self) -> None:
        await self._manager.interrupt_kernel()

    async def run(self, cell: Cell, send: Send) -> None:
        client: Any = self._client
        request = client.session.msg(
            "execute_request",
            {
                "code": cell.code,
                "silent": False,
                "store_history": cell.code != WARM_UP,
                "allow_stdin": False,
                "stop_on_error": False,
            },
            metadata={"env": cell.env, "sandbox_env": cell.sandbox_env},
        )
        client.shell_channel.send(request)
        while True:
            try:
                message = await client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if await self._manager.is_alive():
                    continue
                raise Died("the kernel has ended, as it does when memory runs out or it is restarted") from None
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if event := translate(message["msg_type"], message["content"]):
                await send(event)
        while await client.shell_channel.msg_ready():  # replies say nothing new, but would pile up
            await client.get_shell_msg()

    async def warm_up(self) -> None:
        async def check(event: Event) -> None:
            if event["type"] == "error":
                raise RuntimeError(f"warm the kernel up: {event['value']}\n{event['traceback']}")

        await self.execute(WARM_UP, {}, check, asyncio.Event())
