"""Google's library with its default credentials, and Vault's API with its usual variables."""

import os

import google.auth
import requests
from google.auth.transport.requests import AuthorizedSession

credentials, _ = google.auth.default()
print(AuthorizedSession(credentials).get("https://storage.googleapis.com/echo").text)

vault = requests.Session()
vault.headers["X-Vault-Token"] = os.environ["VAULT_TOKEN"]
print(vault.get(os.environ["VAULT_ADDR"] + "/v1/secret/data/app").text)
print(vault.get(os.environ["VAULT_ADDR"] + "/v1/auth/token/lookup-self").text)
