"""LangChain's standard suite for a sandbox, on its backend for E2B."""

import e2b
import pytest
from common import SLOW
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestKiln(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with e2b.Sandbox.create(timeout=3600, **SLOW) as box:
            yield E2BSandbox(sandbox=box)
