"""JavaScript and TypeScript, on Node.js."""

import json
from pathlib import Path

from context import Cell, Send
from piped_context import PipedContext


class NodeContext(PipedContext):
    def command(self, control: int) -> list[str]:
        return ["node", "--no-warnings", str(Path(__file__).with_name("in_node.cjs")), str(control), self.language]

    async def run(self, cell: Cell, send: Send) -> None:
        request = {"code": cell.code, "env": cell.env, "sandboxEnv": cell.sandbox_env}
        for event in json.loads(await self.ask(json.dumps(request).encode() + b"\n", send)):
            await send(event)
