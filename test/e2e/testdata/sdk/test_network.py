"""Rules and secrets. api.test and other.test admit one token, and echo it at /echo."""

import os

import e2b
from common import Case, sh
from e2b import Secret

CURL = "curl -sS --max-time 600 https://%s/echo 2>&1 || true"


class Network(Case):
    def test_a_secret_is_added_outside_the_sandbox(self):
        token = os.environ["SITE_TOKEN"]
        secret = Secret.create("Site", "not-the-token", metadata={"for": "test"})
        self.assertEqual((secret.name, secret.version, secret.metadata), ("site", 1, {"for": "test"}))
        rules = {"api.test": [{"transform": {"headers": {"Authorization": "Bearer " + Secret.fill(secret)}}}]}
        box = self.create(network={"allow_out": ["api.test"], "deny_out": [e2b.ALL_TRAFFIC], "rules": rules})
        self.assertEqual(box.get_info().network["rules"], rules)
        self.assertEqual(sh(box, CURL % "api.test"), "refused")
        self.assertEqual(Secret.update("site", token).version, 2)
        self.assertEqual(sh(box, CURL % "api.test"), "admitted " + "*" * len(token))
        self.assertIn("Could not resolve", sh(box, CURL % "other.test"))

        box.update_network({"rules": {"other.test": rules["api.test"]}})
        self.assertIn("admitted *", sh(box, CURL % "other.test"))
        self.assertIn("certificate", sh(box, CURL % "api.test"))  # its own, which the guest does not trust
        self.assertEqual((Secret.destroy(secret.secret_id), Secret.exists("site")), (True, False))
        self.assertIn("is gone", sh(box, CURL % "other.test"))
        box.update_network({"allow_internet_access": False})
        self.assertIn("Could not resolve", sh(box, CURL % "other.test"))
