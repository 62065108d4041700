"""Faults that users of such sandboxes have met."""

import os

import e2b
from common import PATIENCE, SLOW, Case, fetch, sh
from e2b import PtySize, Template

SERVE_TLS = """openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -keyout key -out cert 2>/dev/null; echo sealed >page
exec openssl s_server -quiet -WWW -accept 8443 -key key -cert cert"""


class FieldCases(Case):
    def test_the_login_shell_keeps_the_images_path(self):
        path = "/opt/venv/bin:/usr/bin:/bin"
        Template.build(Template().from_template("base").set_envs({"PATH": path}), "own-path", memory_mb=256)
        box = self.create("own-path")
        self.addCleanup(Template.delete, "own-path")
        for user in ("user", "root"):
            self.assertEqual(sh(box, "echo $PATH ${KILN_LOGIN_PATH-}", user=user), path)
        self.assertEqual(sh(box, "echo $PATH", envs={"PATH": "/given:/bin"}), "/given:/bin")
        terminal, shown = box.pty.create(PtySize(24, 200), timeout=PATIENCE), []
        box.pty.send_stdin(terminal.pid, b"echo [$PATH]; exit\n")
        terminal.wait(on_pty=shown.append)
        self.assertIn(f"[{path}]".encode(), b"".join(shown))
        # The image's own scripts still have their say.
        box.files.write("/etc/profile.d/conda.sh", "PATH=/opt/conda/bin:$PATH", user="root")
        self.assertEqual(sh(box, "echo $PATH"), "/opt/conda/bin:" + path)

    def test_files_and_commands(self):
        box = self.create(network={"https_ports": [8443]})
        for user, home in {"user": "/home/user", "root": "/root"}.items():
            self.assertEqual(box.files.write("a/b", user, user=user).path, home + "/a/b")
            self.assertEqual(sh(box, "cat b; pwd", user=user, cwd="a"), f"{user}{home}/a")
        sh(box, "for program in vi nano less adduser unzip jq ssh; do command -v $program || exit 1; done")

        for name in ['say "hi"', "a\ttab", "real %22", "a\nline", "back\\\\slash\\", "100% é;=*"]:
            batch = [{"path": "odd/" + name, "data": name}, {"path": "other", "data": ""}]
            try:
                box.files.write_files(batch)
            except e2b.InvalidArgumentException as refusal:
                self.assertIn("use_octet_stream", str(refusal))
                box.files.write_files(batch, use_octet_stream=True)
            self.assertEqual([entry.name for entry in box.files.list("odd")], [name])
            box.files.remove("odd")

        box.commands.run(SERVE_TLS, background=True, timeout=0)
        self.eventually(lambda: fetch(os.environ["E2B_SANDBOX_URL"] + "/page", Host=box.get_host(8443)) == (200, "sealed\n"))
        self.assertEqual(box.get_info().network["https_ports"], [8443])

        box.pause(**SLOW)
        with self.assertRaisesRegex(e2b.SandboxException, "is paused.*Sandbox.connect"):
            sh(box, "true")

    def test_errors_lead_somewhere(self):
        status, text = fetch(os.environ["E2B_API_URL"] + "/events/sandboxes", X_API_Key=os.environ["E2B_API_KEY"])
        self.assertEqual((status, "does not offer" in text), (400, True), text)
        with self.assertRaisesRegex(e2b.SandboxException, "kiln template desktop"):
            self.create("desktop")
