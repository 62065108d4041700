"""Rules, secrets and identity. api.test and other.test admit one token, and echo it at /echo."""

import json
import os
import subprocess

import e2b
import jwt
from common import SLOW, Case, fetch, sh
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

    def test_an_identity_token_is_added_outside_the_sandbox(self):
        issuer = os.environ["KILN_URL"]
        keys = json.loads(fetch(issuer + "/.well-known/openid-configuration")[1])["jwks_uri"]

        def verify(token):
            key = jwt.PyJWKClient(keys).get_signing_key_from_jwt(token)
            return jwt.decode(token, key, ["ES256"], audience="https://Exact/", issuer=issuer, options={"require": ["exp", "iat", "nbf"]})

        def token_of(box):
            sh(box, CURL % "api.test")
            return fetch(os.environ["LAST_HEARD"])[1]

        rules = {"api.test": [{"transform": lambda ctx: {"headers": {"Authorization": "Bearer " + ctx.iam.tokens["a $b"]}}}]}
        box = self.create(iam={"tokens": {"a $b": {"audience": "https://Exact/", "token_type": "JWT-SVID"}}}, network={"rules": rules})
        first = token_of(box)
        claims = verify(first)
        self.assertEqual(claims["sub"], "spiffe://127.0.0.1/{project_id}/{sandbox_id}/{execution_id}".format(**claims))
        self.assertEqual((claims["sandbox_id"], claims["template_id"], claims["exp"] - claims["iat"]), (box.sandbox_id, "base", 900))
        self.assertEqual(token_of(box), first)

        subprocess.run(["kiln", "identity", "rotate"], check=True)
        box.pause(**SLOW)
        box.connect(timeout=3600, **SLOW)
        second = token_of(box)
        self.assertNotEqual(jwt.get_unverified_header(second)["kid"], jwt.get_unverified_header(first)["kid"])
        self.assertNotEqual(verify(second)["execution_id"], verify(first)["execution_id"])

        subprocess.run(["kiln", "identity", "export", "exported"], check=True)
        with open("exported/.well-known/jwks.json") as file:
            self.assertIn(jwt.get_unverified_header(second)["kid"], file.read())
        unknown = {"api.test": [{"transform": lambda ctx: {"headers": {"A": ctx.iam.tokens["other"]}}}]}
        with self.assertRaisesRegex(e2b.SandboxException, "not among"):
            box.update_network({"rules": unknown})
