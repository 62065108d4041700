"""Checks each delivery in a file by both signatures, and prints the types of the events."""

import base64
import hashlib
import json
import sys

from standardwebhooks import Webhook, WebhookVerificationError

secret = sys.argv[2]
verifier = Webhook(secret if secret.startswith("whsec_") else secret.encode())
with open(sys.argv[1]) as file:
    deliveries = json.load(file)
for delivery in deliveries:
    body, headers = delivery["Body"], {name.lower(): values[0] for name, values in delivery["Header"].items()}
    event = verifier.verify(body, headers)
    assert event["id"] == headers["webhook-id"]
    assert headers["e2b-signature"] == base64.b64encode(hashlib.sha256((secret + body).encode()).digest()).decode().rstrip("=")
    try:
        verifier.verify(body + " ", headers)
    except WebhookVerificationError:
        print(event["type"])
