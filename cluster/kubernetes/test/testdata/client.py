"""Upstream's client, as its README uses it. It waits for a line of input half way."""

import sys

from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.models import SandboxDirectConnectionConfig

router, ca, token, namespace = sys.argv[1:]
client = SandboxClient(
    connection_config=SandboxDirectConnectionConfig(
        api_url=router, ca_cert=ca, extra_headers={"Authorization": f"Bearer {token}"}
    )
)
sandbox = client.create_sandbox(warmpool="web", namespace=namespace)

result = sandbox.commands.run("pwd; echo $GREETING; echo oops >&2; exit 3", timeout=120)
assert (result.stdout, result.stderr, result.exit_code) == ("/app\nhello\n", "oops\n", 3), result

everything = bytes(range(256)) * 4096
sandbox.files.write("a b/é%2F?.bin", everything)
assert sandbox.files.read("a b/é%2F?.bin") == everything
assert [(f.name, f.size, f.type) for f in sandbox.files.list("a b")] == [("é%2F?.bin", len(everything), "file")]
assert [(f.name, f.type) for f in sandbox.files.list(".")] == [("a b", "directory")]
assert sandbox.files.exists("a b") and not sandbox.files.exists("absent")

sandbox.files.write("script.sh", "echo $((6 * 7)) >answer")
sandbox.commands.run("sh script.sh", timeout=120)
assert sandbox.files.read("answer") == b"42\n"

print(sandbox.sandbox_id, flush=True)
sys.stdin.readline()

assert sandbox.files.read("answer") == b"42\n"
sandbox.terminate()
