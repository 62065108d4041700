"""A sandbox's life through the Python SDK. It runs against one node, and across a fleet."""

import asyncio
import datetime
import os
import unittest

import e2b
from common import PATIENCE, SLOW, Case, fetch, sh
from e2b import AsyncSandbox, Sandbox, SandboxQuery, SandboxState


class Life(Case):
    def test_commands_files_and_links(self):
        box = self.create(envs={"WHO": "sandbox"})
        self.assertEqual(sh(box, "echo $WHO $MORE $USER $PWD $E2B_SANDBOX_ID", envs={"MORE": "é"}), f"sandbox é user /home/user {box.sandbox_id}")
        with self.assertRaises(e2b.CommandExitException) as failed:
            sh(box, "echo no >&2; exit 3")
        self.assertEqual((failed.exception.exit_code, failed.exception.stderr), (3, "no\n"))
        with self.assertRaisesRegex(e2b.CommandExitException, "out of memory"):
            sh(box, "read _ kib _ </proc/meminfo; dd if=/dev/zero of=/dev/null bs=$((kib - 1024))K count=1")
        cat = box.commands.run("cat", background=True, stdin=True, timeout=PATIENCE)
        self.assertIn(cat.pid, [p.pid for p in box.commands.list()])
        box.commands.send_stdin(cat.pid, "typed")
        box.commands.close_stdin(cat.pid)
        self.assertEqual(cat.wait().stdout, "typed")

        box.files.write("d/a b&c.txt", "text")
        self.assertEqual([entry.path for entry in box.files.list("d")], ["/home/user/d/a b&c.txt"])
        with self.assertRaises(e2b.FileNotFoundException):
            box.files.read("absent")
        link = box.download_url("d/a b&c.txt", use_signature_expiration=PATIENCE)
        self.assertEqual(fetch(link), (200, "text"))
        self.assertEqual(fetch(link, b"x", Content_Type="application/octet-stream")[0], 401)
        self.assertEqual(fetch(box.upload_url("up"), b"sent", Content_Type="application/octet-stream")[0], 200)
        self.assertEqual(box.files.read("up"), "sent")
        self.assertGreater(box.get_metrics()[0].mem_total, 100 << 20)

        self.assertTrue(box.kill())
        self.assertEqual((box.kill(), box.is_running(), fetch(link)[0]), (False, False, 401))
        with self.assertRaises(e2b.SandboxNotFoundException):
            box.get_info()
        status, answer = fetch(f"{os.environ['E2B_API_URL']}/sandboxes/{box.sandbox_id}", X_API_Key=os.environ["E2B_API_KEY"])
        self.assertEqual(status, 404)
        self.assertRegex(answer, r"was deleted at \d{4}-.*a call asked for it")

    def test_memory_goes_through_a_pause_a_fork_and_a_snapshot(self):
        box = self.create(metadata={"a b": "c&d=%"}, network={"allow_public_traffic": False, "mask_request_host": "app:${PORT}"})
        box.files.write("serve.py", SERVER)
        box.commands.run("exec python -S serve.py", background=True, timeout=0).disconnect()

        def visit(sandbox, token=None):
            return fetch(os.environ["E2B_SANDBOX_URL"], Host=sandbox.get_host(8000), E2B_Traffic_Access_Token=token or sandbox.traffic_access_token)

        self.eventually(lambda: visit(box)[0] == 200)
        self.assertEqual(visit(box, token="wrong")[0], 401)
        self.assertEqual((box.pause(), box.pause(), box.is_running()), (True, False, False))
        paused = Sandbox.list(SandboxQuery(metadata={"a b": "c&d=%"}, state=[SandboxState.PAUSED])).next_items()
        self.assertEqual([s.sandbox_id for s in paused], [box.sandbox_id])
        box.connect(timeout=3000)
        self.assertEqual(visit(box), (200, "2 app:8000"))

        child = self.own(box.fork(timeout=2000)[0])
        self.assertEqual((visit(child), visit(box)), ((200, "3 app:8000"), (200, "3 app:8000")))
        self.assertEqual(sh(child, "echo $E2B_SANDBOX_ID"), child.sandbox_id)
        self.assertEqual(visit(child, token=box.traffic_access_token)[0], 401)
        self.assertLess(child.get_info().end_at, datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2001))
        pages = Sandbox.list(SandboxQuery(metadata={"a b": "c&d=%"}), limit=1)
        self.assertEqual([pages.next_items()[0].sandbox_id for _ in range(2)] + [pages.has_next], [child.sandbox_id, box.sandbox_id, False])

        snapshot = box.create_snapshot().snapshot_id
        self.assertEqual([s.snapshot_id for s in Sandbox.list_snapshots(sandbox_id=box.sandbox_id).next_items()], [snapshot])
        box.kill()
        self.assertTrue(visit(self.create(snapshot))[1].startswith("4 8000-"))
        self.assertEqual((Sandbox.delete_snapshot(snapshot), Sandbox.delete_snapshot(snapshot)), (True, False))

    def test_timeouts(self):
        box = self.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        end = box.get_info().end_at
        box.connect(timeout=10)
        self.assertEqual(box.get_info().end_at, end)
        box.files.write("kept", "yes")
        box.pause()
        self.assertEqual(box.files.read("kept"), "yes")
        box.set_timeout(1)
        self.eventually(lambda: box.get_info().state == SandboxState.PAUSED)
        doomed = self.create()
        doomed.set_timeout(1)
        self.eventually(lambda: not doomed.is_running())


class Async(unittest.IsolatedAsyncioTestCase):
    async def test_streams(self):
        box = await AsyncSandbox.create(timeout=3600, **SLOW)
        self.addCleanup(Sandbox.kill, box.sandbox_id)
        changes, screen = asyncio.Queue(), []
        watch = await box.files.watch_dir(".", changes.put_nowait, timeout=PATIENCE)
        terminal = await box.pty.create(e2b.PtySize(rows=30, cols=100), screen.append, timeout=PATIENCE)
        await box.pty.send_stdin(terminal.pid, b"touch made; stty size; exit\n")
        await terminal.wait()
        self.assertIn(b"30 100", b"".join(screen))
        self.assertEqual((await changes.get()).name, "made")
        await watch.stop()
        await box.pause()
        again = await AsyncSandbox.connect(box.sandbox_id, **SLOW)
        self.assertTrue(await again.files.exists("made"))


# It answers with how often it has been asked, and as which host.
SERVER = r"""
import socket
listener = socket.create_server(("127.0.0.1", 8000))
for visits in range(1, 1000):
    client = listener.accept()[0]
    host = client.recv(9999).decode().split("Host: ")[1].split()[0]
    client.sendall(f"HTTP/1.0 200 OK\r\n\r\n{visits} {host}".encode())
    client.close()
"""
