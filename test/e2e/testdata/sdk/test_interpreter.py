"""The code interpreter through its Python SDK."""

import asyncio
import base64
import io
import os
import zipfile

import e2b
from common import PATIENCE, SLOW, Case, fetch
from e2b_code_interpreter import AsyncSandbox, Sandbox

DRAW = "import numpy, random; [random.random(), numpy.random.rand()]"


def run(box, code, **options):
    return box.run_code(code, **{"timeout": PATIENCE, **options})


class Interpreter(Case):
    def start(self, **options):
        return self.own(Sandbox.create(timeout=3600, **SLOW, **options))

    def test_a_package_from_a_cell_and_charts(self):
        box, wheel = self.start(), io.BytesIO()
        with zipfile.ZipFile(wheel, "w") as files:
            files.writestr("made.py", "answer = 42")
            files.writestr("made-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made\nVersion: 1\n")
            files.writestr("made-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            files.writestr("made-1.dist-info/RECORD", "")
        box.files.write("made-1-py3-none-any.whl", wheel.getvalue())
        self.assertEqual(run(box, "import made").error.name, "ModuleNotFoundError")
        run(box, "!pip install --no-index --disable-pip-version-check made-1-py3-none-any.whl")
        self.assertEqual(run(box, "import made; made.answer").text, "42")
        libraries = ["bs4", "openpyxl", "PIL", "plotly", "requests", "scipy", "seaborn", "sklearn", "sympy", "yaml"]
        self.assertEqual(run(box, f"import importlib.util; [name for name in {libraries} if not importlib.util.find_spec(name)]").text, "[]")

        def chart(drawing):
            (result,) = run(box, f"import matplotlib.pyplot as plt, numpy; {drawing}; plt.title('T'); plt.show()").results
            self.assertTrue(result.png)
            return result.chart

        line = chart("plt.plot(numpy.arange(2), [3, 4.5], label='L')")
        self.assertEqual((line.type, line.title, line.elements[0].label, line.elements[0].points), ("line", "T", "L", [(0, 3), (1, 4.5)]))
        self.assertEqual([(bar.label, bar.value) for bar in chart("plt.bar(['a', 'b'], [1, 2])").elements], [("a", 1), ("b", 2)])
        for kind, drawing in {
            "pie": "plt.pie([1, 3], labels=['a', 'b'])",
            "scatter": "plt.scatter([1, 2], [3, float('nan')])",
            "box_and_whisker": "plt.boxplot([[1, 2, 3, 4, 5], [2, 3, 5, 7, 8, 30]], patch_artist=True)",
            "superchart": "plt.subplot(121).plot([1]); plt.subplot(122).plot([2])",
            "unknown": "plt.imshow([[1]])",
        }.items():
            self.assertEqual(chart(drawing).type, kind)
        # e2b-charts fails on a lone box.
        self.assertIsNone(chart("plt.boxplot([[1, 2, 3, 9]], patch_artist=True)"))

    def test_javascript_and_typescript(self):
        box = self.start(envs={"WHO": "sandbox"})

        def js(code, language="javascript", **options):
            return run(box, code, language=language, **options)

        done = js("import fs, { existsSync as has } from 'node:fs'\nconst x = 6; console.log('é'); process.env.WHO + process.env.ONCE", envs={"ONCE": "!"})
        self.assertEqual((done.error, done.text, done.logs.stdout), (None, "sandbox!", ["é\n"]))
        box.files.write("node_modules/own/index.js", "exports.seven = 7")
        done = js("const x = await Promise.resolve(6 * (await import('own')).seven); ({ x, there: has('node_modules'), once: process.env.ONCE })", "js")
        self.assertEqual(done.results[0].json, {"x": 42, "there": True})
        error = js("null.x").error
        self.assertEqual((error.name, "null" in error.value), ("TypeError", True))

        def leave(_):
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            js("console.log('begun'); for (;;);", on_stdout=leave)
        self.assertEqual(js("x").text, "42")
        js("Math.random()")
        self.assertEqual(len({run(b, "Math.random()", language="js").text for b in [box, self.own(box.fork(**SLOW)[0])]}), 2)

        self.assertIsNone(js("import { EOL } from 'os'; enum Size { Big = 7 }; export const times = (n: number): number => n * Size.Big", "ts").error)
        self.assertEqual(js("interface A { n: number }; const a: A = { n: 6 }; times(a.n) + EOL", "typescript").text, "42\n")
        self.assertEqual(js("const n: = 1", "ts").error.name, "SyntaxError")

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
        with self.assertRaisesRegex(e2b.SandboxException, "python, bash, javascript"):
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
