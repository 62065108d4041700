#!/usr/bin/python3
"""MAAS's installer runs this from the ESP, once it has written the image.

It keeps the deployment's user data as the host's config. MAAS takes the request
for that as the end of the deployment.
"""

import json
import os
import time
import urllib.request
import uuid
from pathlib import Path


def main() -> None:
    maas = json.loads(Path(os.environ["CONFIG"]).read_text())["reporting"]["maas"]
    oauth = {
        "version": "1.0",
        "signature_method": "PLAINTEXT",
        "consumer_key": maas["consumer_key"],
        "token": maas["token_key"],
        "signature": "%26" + maas["token_secret"],
        "nonce": uuid.uuid4().hex,
        "timestamp": int(time.time()),
    }
    fields = ", ".join(f'oauth_{name}="{value}"' for name, value in oauth.items())
    request = urllib.request.Request(
        maas["endpoint"].rpartition("/status/")[0] + "/2012-03-01/user-data",
        headers={"Authorization": "OAuth " + fields},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as response:
        user_data = response.read()
    config = Path(os.environ["TARGET_MOUNT_POINT"], "kiln", "host.toml")
    config.parent.mkdir(exist_ok=True)
    config.write_bytes(user_data)


main()
