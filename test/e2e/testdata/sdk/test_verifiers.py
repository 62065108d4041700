"""The runtime of verifiers."""

import unittest

import common  # noqa: F401  (it checks where the SDK leads)
from verifiers.v1.runtimes.e2b import E2BConfig, E2BRuntime

FETCH = ["curl", "-fsm", "60", "https://pypi.org/simple/greeting/"]


class Runtime(unittest.IsolatedAsyncioTestCase):
    async def test_a_rollout(self):
        runtime = E2BRuntime(E2BConfig(cpu=1, memory=0.25, allow=["example.test"]))
        await runtime.start()
        self.addAsyncCleanup(runtime.teardown)
        await runtime.write("in/file", b"written")
        result = await runtime.run_program(["sh", "-c", "cat in/file; echo $A $PWD $(id -u); exit 3"], {"A": "b"})
        self.assertEqual((result.exit_code, result.stdout), (3, "writtenb /app 0\n"))

        # Bytes pass both ways as they are, and a signal finds the process by its pid.
        process, sent, received = await runtime.open_process(["cat"], {}), bytes(range(256)) * 64, b""
        await process.write(sent)
        async for chunk in process.stdout:
            if (received := received + chunk) == sent:
                break
        self.assertEqual(received, sent)
        await process.terminate()
        self.assertNotEqual(await process.wait(), 0)

        self.assertEqual((await runtime.run(FETCH, {})).exit_code, 0)
        await runtime.prepare_execution([])
        self.assertNotEqual((await runtime.run(FETCH, {})).exit_code, 0)
