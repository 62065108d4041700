"""The code interpreter through its Python SDK."""

import asyncio
import base64
import os

import e2b
from common import PATIENCE, SLOW, Case, fetch
from e2b_code_interpreter import AsyncSandbox, Sandbox

DRAW = "import numpy, random; [random.random(), numpy.random.rand()]"


def run(box, code, **options):
    return box.run_code(code, **{"timeout": PATIENCE, **options})


class Interpreter(Case):
    def start(self, **options):
        return self.own(Sandbox.create(timeout=3600, **SLOW, **options))

    def test_python(self):
        box, lines = self.start(envs={"WHO": "sandbox"}), []
        self.assertEqual(run(box, "import sys; sorted({'pandas', 'matplotlib.pyplot'} & set(sys.modules))").results[0].json, ["matplotlib.pyplot", "pandas"])
        done = run(box, "import os; x = 6; print('é'); os.environ['WHO'] + os.environ['ONCE']", envs={"ONCE": "!"}, on_stdout=lambda m: lines.append(m.line))
        self.assertEqual((done.text, "".join(lines), done.execution_count), ("sandbox!", "é\n", 2))
        self.assertEqual(run(box, "x * 7, os.getenv('ONCE')").text, "(42, None)")
        error = run(box, "1 / 0").error
        self.assertEqual((error.name, error.value), ("ZeroDivisionError", "division by zero"))

        table = run(box, "import pandas; frame = pandas.DataFrame({'a': [1, 2.5], 'b': ['x', None]}); frame").results[0]
        self.assertEqual(table.data, {"a": [1, 2.5], "b": ["x", None]})
        self.assertIn("<table", table.html)
        self.assertEqual(base64.b64decode(run(box, "frame.plot();").results[0].png)[:4], b"\x89PNG")

        # Leaving interrupts the cell, and keeps the state.
        def leave(_):
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            run(box, "import time; print('begun', flush=True); time.sleep(9999)", on_stdout=leave)
        self.assertEqual(run(box, "x").text, "6")

        other = box.create_code_context(cwd="/tmp")
        self.assertEqual(run(box, "import os; 'x' in dir(), os.getcwd()", context=other).text, "(False, '/tmp')")
        self.assertEqual(run(box, "os.kill(os.getpid(), 9)", context=other).error.name, "ContextEnded")
        box.remove_code_context(other)
        self.assertEqual([context.language for context in box.list_code_contexts()], ["python"])
        with self.assertRaisesRegex(e2b.SandboxException, "python and bash"):
            run(box, "1", language="r")
        # The sandbox's ports are public, but for this one.
        self.assertEqual(fetch(os.environ["E2B_SANDBOX_URL"] + "/health", Host=box.get_host(49999))[0], 401)

    def test_bash(self):
        box = self.start(envs={"WHO": "sandbox"})

        def bash(code, **options):
            done = run(box, code, language="bash", **options)
            return "".join(done.logs.stdout), "".join(done.logs.stderr), done.error and done.error.value

        self.assertEqual(bash("cd /tmp; declare x=6; printenv WHO ONCE", envs={"ONCE": "it's"}), ("sandbox\nit's\n", "", None))
        self.assertEqual(bash("echo $x $PWD $ONCE; echo no >&2; (exit 3)"), ("6 /tmp\n", "no\n", "3"))
        with self.assertRaises(e2b.TimeoutException):
            bash("sleep 9999; x=0", timeout=5)
        self.assertEqual(bash("echo $x")[0], "6\n")
        box.restart_code_context("bash")
        self.assertEqual(bash("echo $x")[0], "\n")
        self.assertIn("exited", bash("exit")[2])

    def test_clones_share_no_random_state(self):
        first, second = self.start(), self.start()
        draws = [run(box, DRAW).results[0].json for box in (first, second)]
        run(first, "echo $RANDOM", language="bash")
        family = (first, self.own(first.fork(timeout=3600)[0]))
        draws += [run(box, DRAW).results[0].json for box in family]
        self.assertEqual(len({number for draw in draws for number in draw}), 8)
        self.assertEqual(len({run(box, "echo $RANDOM$RANDOM$RANDOM", language="bash").logs.stdout[0] for box in family}), 2)

        async def in_async():
            return await run(await AsyncSandbox.connect(second.sandbox_id, **SLOW), "6 * 7")

        self.assertEqual(asyncio.run(in_async()).text, "42")
