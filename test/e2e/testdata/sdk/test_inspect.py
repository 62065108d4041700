"""Inspect, with its own provider for E2B."""

import asyncio
import os
import shutil
import tempfile
import unittest
from pathlib import Path

import common  # noqa: F401  (it checks where the SDK leads)
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment

# Its maintainers expect these to fail on hosted E2B, in tests/e2b of inspect_sandboxes.
FAIL_ON_E2B = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
    "test_exec_permission_error",
    "test_exec_timeout_not_raised_on_fast_signal_death",
    "test_exec_as_nonexistent_user",
    "test_exec_large_command",
}

# These pass the provider an argument that it lacks, so no request is made.
FAIL_IN_THE_PROVIDER = {"test_read_file_as_user", "test_write_file_as_user"}


class SelfCheck(unittest.TestCase):
    def test_all(self):
        async def failures():
            await E2BSandboxEnvironment.task_init("check", None)
            sandboxes, failed = await E2BSandboxEnvironment.sample_init("check", None, {}), {}
            checks = {name: check for name, check in vars(self_check).items() if name.startswith("test_")}
            for name, check in checks.items():
                try:
                    await check(sandboxes["default"])
                except Exception as error:  # noqa: BLE001  (any of them fails a check)
                    failed[name] = repr(error)[:300]
            await E2BSandboxEnvironment.sample_cleanup("check", None, sandboxes, False)
            print(f"{len(failed)} of {len(checks)} fail:", *failed)
            self.assertGreaterEqual(len(checks), 50)
            return failed

        failed = asyncio.run(failures())
        for name in FAIL_IN_THE_PROVIDER:
            self.assertIn("unexpected keyword argument", failed.pop(name))
        self.assertEqual({name: error for name, error in failed.items() if name not in FAIL_ON_E2B}, {})


@solver
def answer_by(script):
    async def solve(state, _):
        result = await sandbox().exec(["sh", "-c", script])
        state.output.completion = result.stdout + result.stderr
        return state

    return solve


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def evaluate(self, config, script, target):
        samples = [Sample("Say what the file says.", target=target, files={"input.txt": "given "})]
        task = inspect_ai.Task(samples, solver=answer_by(script), scorer=match("exact"), sandbox=("e2b", str(self.folder / config)))
        (log,) = inspect_ai.eval(task, model="mockllm/model", log_dir=str(self.folder / "logs"), display="none")
        self.assertEqual(log.status, "success", log.error and log.error.traceback)
        self.assertEqual(log.samples[0].scores["match"].value, "C", log.samples[0].output.completion)


class Evaluation(Case):
    def test_a_sample_finds_its_files(self):
        (self.folder / "Dockerfile").write_text("FROM python:3.11-slim\nWORKDIR /workspace\nCOPY copied.txt .\n")
        (self.folder / "copied.txt").write_text("copied")
        self.evaluate("Dockerfile", "cat input.txt copied.txt", "given copied")


class Services(Case):
    def test_a_sample_reaches_another_service(self):
        shutil.copy(os.environ["BUSYBOX"], self.folder / "busybox")
        (self.folder / "Dockerfile").write_text("""FROM scratch
COPY --chmod=755 busybox /bin/busybox
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install /bin && mkdir /tmp /www && echo served >/www/index.html"]
WORKDIR /www
""")
        (self.folder / "compose.yaml").write_text("""services:
  default: {build: ., command: sleep 9999}
  site: {build: ., command: httpd -f}
x-e2b: {cpu_count: 1, memory_mb: 1024}
""")
        self.evaluate("compose.yaml", "cat input.txt; wget -qO- site", "given served")
