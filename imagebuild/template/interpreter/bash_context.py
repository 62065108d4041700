"""Bash, as one shell that lasts."""

import shlex
import tempfile

from context import Cell, Send, error
from piped_context import PipedContext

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


class BashContext(PipedContext):
    def command(self, control: int) -> list[str]:
        return ["/bin/bash", "-c", LOOP.format(fd=control), "bash"]

    async def run(self, cell: Cell, send: Send) -> None:
        command = ""
        if cell.sandbox_env is not None:
            command = f"export HOME {assignments(cell.sandbox_env)}; RANDOM=$SRANDOM; "
        with tempfile.NamedTemporaryFile("w", prefix="kiln-cell-", errors="replace") as script:
            script.write(cell.code)
            script.flush()
            command += f"{assignments(cell.env)} source {script.name}\0"
            status = await self.ask(command.encode(), send)
        if status != b"0":
            await send(error("ExitStatus", status.decode()))
