"""What the scripts share. The Go tests run them, with the variables of `kiln env`."""

import os
import time
import unittest
import urllib.error
import urllib.request

from e2b import Sandbox

# An emulated guest is slow.
PATIENCE = 900
SLOW = {"request_timeout": PATIENCE}

assert all(os.environ[name].startswith("http://127.0.0.1:") for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"))


def fetch(url, data=None, **headers):
    request = urllib.request.Request(url, data, {name.replace("_", "-"): value for name, value in headers.items()})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code, refusal.read().decode()


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, timeout=PATIENCE, **options).stdout.strip()


class Case(unittest.TestCase):
    def own(self, sandbox):
        self.addCleanup(sandbox.kill)
        return sandbox

    def create(self, template="base", **options):
        return self.own(Sandbox.create(template, **{"timeout": 3600, **SLOW, **options}))

    def eventually(self, holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.3)
