"""The desktop through its Python SDK."""

import os
from pathlib import Path

from common import SLOW, Case, fetch, sh
from e2b import CommandExitException
from e2b_desktop import Sandbox


class Desktop(Case):
    def test_desktop(self):
        box = self.own(Sandbox.create(timeout=3600, **SLOW))
        self.assertEqual(box.get_screen_size(), (1024, 768))

        def windows():
            try:
                return box.get_application_windows("xfce4-terminal")
            except CommandExitException:
                return []

        box.launch("xfce4-terminal")
        self.eventually(windows)
        sh(box, f"xdotool windowactivate --sync {windows()[0]}")
        box.write("echo $((6 * 7)) | tee typed")
        box.press("enter")
        self.eventually(lambda: box.files.exists("typed") and box.files.read("typed") == "42\n")
        box.move_mouse(300, 200)
        self.assertEqual(box.get_cursor_position(), (300, 200))

        box.stream.start()
        page = fetch(os.environ["E2B_SANDBOX_URL"] + "/vnc.html", Host=box.get_host(6080))
        self.assertEqual((page[0], "noVNC" in page[1]), (200, True))

        picture = box.screenshot()
        self.assertEqual(picture[:4], b"\x89PNG")
        if folder := os.environ["SCREENSHOTS"]:
            Path(folder, "desktop.png").write_bytes(picture)
