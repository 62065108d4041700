"""The executor of smolagents, which installs packages from a cell."""

import unittest

from common import SLOW
from smolagents import AgentLogger, FinalAnswerTool
from smolagents.remote_executors import E2BExecutor


class Executor(unittest.TestCase):
    def test_a_step(self):
        # The index has a CA of its own, which only the node knows.
        rule = {"pypi.org": [{"transform": {"headers": {"X-Any": "thing"}}}]}
        executor = E2BExecutor(["greeting"], AgentLogger(0), timeout=3600, network={"rules": rule}, **SLOW)
        self.addCleanup(executor.cleanup)
        executor.send_tools({"final_answer": FinalAnswerTool()})
        executor.send_variables({"given": [6, 7]})
        self.assertEqual(executor("import greeting").logs.strip(), "from pip")
        answer = executor("final_answer(given[0] * given[1])")
        self.assertEqual((answer.output, answer.is_final_answer), (42, True))
