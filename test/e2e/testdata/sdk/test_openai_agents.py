"""The sandbox session of OpenAI Agents, which pins an old SDK."""

import hashlib
import io
import os
import tarfile
import unittest
from pathlib import Path

import common  # noqa: F401  (it checks where the SDK leads)
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest
from agents.sandbox.entries import File


class Session(unittest.IsolatedAsyncioTestCase):
    async def test_a_session_and_its_resume(self):
        client, data = E2BSandboxClient(), os.urandom(6 << 20)
        options = E2BSandboxClientOptions("e2b", timeout=3600, envs={"WHO": "agent"}, pause_on_exit=True, exposed_ports=(8000,))
        session = await client.create(manifest=Manifest(entries={"given.txt": File(content=b"given ")}), options=options)
        await session.start()
        self.assertEqual((await session.exec("cat given.txt; echo $WHO")).stdout, b"given agent\n")
        await session.write(Path("in/data"), io.BytesIO(data))
        self.assertEqual((await session.exec("sha256sum <in/data")).stdout[:64].decode(), hashlib.sha256(data).hexdigest())

        terminal = await session.pty_exec_start("read word; echo got $word", tty=True, yield_time_s=1)
        typed = await session.pty_write_stdin(session_id=terminal.process_id, chars="typed\n", yield_time_s=30)
        self.assertIn(b"got typed", typed.output)
        self.assertRegex((await session.resolve_exposed_port(8000)).host, r"^8000-\w+\.localhost$")

        # The workspace leaves through one command's output.
        with tarfile.open(fileobj=await session.persist_workspace()) as saved:
            self.assertEqual(saved.extractfile("./in/data").read(), data)

        await session.aclose()
        again = await client.resume(session.state)
        await again.start()
        self.assertEqual((await again.read(Path("given.txt"))).read(), b"given ")
        again.state.pause_on_exit = False
        await again.aclose()
