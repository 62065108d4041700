"""What Kiln does not offer is an error in the SDK's own terms, and makes no sandbox."""

import e2b
from common import Case
from e2b import Sandbox


class Refusals(Case):
    def test_options(self):
        before = len(Sandbox.list().next_items())
        for word, options in {
            "mcp": {"mcp": {"duckduckgo": {}}},
            "no identity": {"iam": {"tokens": {"t": {"audience": "a", "token_type": "JWT-SVID"}}}},
            "no volume": {"volume_mounts": {"/mnt": "absent"}},
            "guest agent": {"network": {"https_ports": [49983]}},
            "proxy": {"network": {"egress_proxy": {"address": "proxy.test:1080"}}},
            "denyOut": {"network": {"allow_out": ["example.test"]}},
            "no template": {"template": "absent"},
        }.items():
            with self.subTest(word), self.assertRaisesRegex(e2b.SandboxException, word):
                self.create(**options)
        self.assertEqual(len(Sandbox.list().next_items()), before)

    def test_keys(self):
        with self.assertRaises(e2b.AuthenticationException):
            Sandbox.create(api_key="e2b_" + "0" * 40)
