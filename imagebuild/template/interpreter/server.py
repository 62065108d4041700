"""The HTTP server that E2B's code interpreter SDKs call.

It starts when the template is baked, so each sandbox wakes with a warm kernel. It checks
no token: it listens on the loopback, and the node guards the port.
"""

import asyncio
import json
import os
import signal
import sys
import uuid
from typing import Any

from bash_context import BashContext
from context import Context, Event
from node_context import NodeContext
from python_context import PythonContext
from tornado import iostream, web

PORT = 49999
KEEPALIVE_SECONDS = 5
LANGUAGES: dict[str, type[Context]] = {"python": PythonContext, "bash": BashContext, "javascript": NodeContext, "typescript": NodeContext}
SHORT_NAMES = {"js": "javascript", "ts": "typescript"}

# By id. A language's default context has the language's name.
contexts: dict[str, Context] = {}


def refusal(status: int, message: str) -> Exception:
    error: Exception = web.HTTPError(status, "%s", message)
    return error


def new_context(context_id: str, language: str, cwd: str) -> Context:
    if language not in LANGUAGES:
        raise refusal(400, f"Kiln's interpreter runs {', '.join(LANGUAGES)}, and not {language!r}")
    if not os.path.isdir(cwd):
        raise refusal(400, f"there is no folder {cwd!r}; make it first")
    contexts[context_id] = LANGUAGES[language](context_id, language, cwd)
    return contexts[context_id]


def default_context(language: str) -> Context:
    return contexts.get(language) or new_context(language, language, os.getcwd())


def find_context(context_id: str) -> Context:
    if context_id not in contexts:
        raise refusal(404, f"there is no context {context_id!r}")
    return contexts[context_id]


class Handler(web.RequestHandler):
    def field(self, name: str, kind: type) -> Any:
        try:
            value = json.loads(self.request.body or b"{}").get(name)
        except (ValueError, AttributeError):
            raise refusal(400, "the body is not a JSON object") from None
        if value is not None and not isinstance(value, kind):
            raise refusal(400, f"{name} is not a {kind.__name__}")
        return value

    def language(self) -> str:
        name: str = (self.field("language", str) or "python").lower()
        return SHORT_NAMES.get(name, name)

    def answer(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(error.args[0] if isinstance(error, web.HTTPError) and error.args else str(error))


class Health(Handler):
    def get(self) -> None:
        self.answer("OK")


class Contexts(Handler):
    def get(self) -> None:
        self.answer([context.describe() for context in contexts.values()])

    async def post(self) -> None:
        context = new_context(str(uuid.uuid4()), self.language(), self.field("cwd", str) or os.getcwd())
        await context.restart()
        self.answer(context.describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        context = find_context(context_id)
        del contexts[context_id]
        await context.close()


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await find_context(context_id).restart()


class Execute(Handler):
    def initialize(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()  # which is how an SDK interrupts

    async def post(self) -> None:
        context_id, language = self.field("context_id", str), self.field("language", str)
        if context_id and language:
            raise refusal(400, "give a context or a language, and not both")
        code = self.field("code", str) or ""
        env = {name: str(value) for name, value in (self.field("env_vars", dict) or {}).items()}
        if not all(name.isascii() and name.isidentifier() and "\0" not in env[name] for name in env):
            raise refusal(400, "a variable's name is of letters, digits and _, and its value has no NUL")
        context = find_context(context_id) if context_id else default_context(self.language())

        self.set_header("Content-Type", "application/x-ndjson")
        running = asyncio.create_task(context.execute(code, env, self.send, self.abandoned))
        while not running.done():
            await self.send({"type": "keepalive"})
            await asyncio.wait([running], timeout=KEEPALIVE_SECONDS)
        await running
        await self.send({"type": "end_of_execution"})

    async def send(self, event: Event) -> None:
        if self.abandoned.is_set():
            return
        # In ASCII, since the JavaScript SDK spoils a character that is split between reads.
        self.write(json.dumps(event) + "\n")
        try:
            await self.flush()
        except iostream.StreamClosedError:
            self.abandoned.set()


async def main() -> None:
    python = default_context("python")
    if isinstance(python, PythonContext):
        await python.warm_up()
    routes = [
        ("/health", Health),
        ("/execute", Execute),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", OneContext),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    port = int(sys.argv[1]) if len(sys.argv) > 1 else PORT
    web.Application(routes, log_function=lambda _: None).listen(port, "127.0.0.1")
    await asyncio.Event().wait()


if __name__ == "__main__":
    # Were it ignored here, no context could be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    asyncio.run(main())
