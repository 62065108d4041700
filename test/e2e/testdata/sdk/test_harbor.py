"""Harbor's own agents on tasks in the shapes of Terminal-Bench's: oracle must score 1, and nop 0."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import common  # noqa: F401  (it checks where the SDK leads)

E2B, KILN = "e2b", "kiln_harbor:KilnEnvironment"
FROM = "FROM python:3.11-slim\n"
LONG_NAME = "a-task-with-a-name-that-goes-on-" + "and-on-" * 10 + "for-long"


def task(solve, check, dockerfile=None, settings="", **files):
    return {
        "instruction.md": "Do as the solution does.\n",
        "task.toml": f"[verifier]\ntimeout_sec = 900\n[agent]\ntimeout_sec = 900\n[environment]\nbuild_timeout_sec = 3000\ncpus = 1\nmemory_mb = 256\n{settings}\n",
        "solution/solve.sh": f"#!/bin/bash\nset -e\n{solve}\n",
        "tests/test.sh": f"#!/bin/bash\nif ({check}) >&2; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n",
        **({"environment/Dockerfile": dockerfile} if dockerfile else {}),
        **{f"environment/{name}": content for name, content in files.items()},
    }


# Harbor's provider for E2B can run these.
PLAIN = {
    LONG_NAME: task("tool <input.txt >output.txt", "grep -x 6 /app/output.txt",
        FROM + 'ENV PATH=/opt/tools:$PATH\nWORKDIR /app\nCOPY tool /opt/tools/\nCOPY input.txt .\nRUN chmod +x /opt/tools/tool',
        tool="#!/bin/sh\nwc -c\n", **{"input.txt": "hello\n"}),
    "ready-image": task("echo done >/tmp/done", "test -s /tmp/done", settings='docker_image = "python:3.11-slim"'),
    "package-index": task("pip install -q greeting", "python -m greeting | grep 'from pip'", FROM),
    "no-network": task("curl -m 60 https://pypi.org/simple/greeting/ || touch /refused", "test -e /refused", FROM, 'network_mode = "no-network"'),
    "daemon": task("runuser -u www-data -- sh -c 'setsid nohup python -m http.server 80 >/dev/null 2>&1 & echo $! >/var/run/site/pid'\nuntil curl -s localhost; do sleep 1; done",
        "kill -0 $(cat /run/site/pid) && curl -fs localhost", FROM + "WORKDIR /srv\nRUN mkdir /var/run/site && chown www-data /var/run/site"),
    "git-history": task("git revert --no-edit HEAD", "grep -x good file && test $(git rev-list --count HEAD) = 3", FROM + """WORKDIR /repo
RUN git init -q && git config user.name test && git config user.email test@example.com && \\
    echo good >file && git add file && git commit -qm one && echo bad >file && git commit -qam two"""),
}

# These need Kiln's.
DEMANDING = {
    "multi-stage": task("cp /made /app/answer", "grep -x built /app/answer", "FROM busybox:1 AS maker\nRUN echo built >/made\n" + FROM + "COPY --from=maker /made /\nWORKDIR /app"),
    "large-disk": task("fallocate -l 3G /large", "test $(stat -c %b /large) -gt 6000000", FROM, "storage_mb = 4096"),
    "compose-client": task("curl -fs site >/answer", "grep -x served /answer", FROM, **{"page/index.html": "served\n", "docker-compose.yaml": """services:
  main:
    depends_on: {site: {condition: service_healthy}}
  site:
    image: busybox:1
    command: httpd -f -h /www
    volumes: [./page:/www]
    healthcheck: {test: wget -qO- 127.0.0.1, interval: 3s, timeout: 60s}
"""}),
    "compose-volume": task("echo $WORD >/shared/word", "curl -fs reader/word | grep -x given", FROM, **{
        "reader/Dockerfile": "FROM busybox:1\nCMD httpd -f -h /www",
        "docker-compose.yaml": """services:
  main: {environment: [WORD=given], volumes: [shared:/shared]}
  reader: {build: reader, volumes: ["shared:/www:ro"]}
volumes: {shared: }
"""}),
}


class Harbor(unittest.TestCase):
    def score(self, provider, tasks, agent, attempts=1, at_once=2):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, files in tasks.items():
            (root / "tasks" / name / "environment").mkdir(parents=True)
            for file, content in files.items():
                path = root / "tasks" / name / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content)
        command = ["harbor", "run", "-q", "-y", "-p", root / "tasks", "-o", root / "jobs", "-e", provider, "-a", agent, "-k", attempts, "-n", at_once]
        subprocess.run(map(str, command), check=True, stdout=subprocess.DEVNULL)
        scores = []
        for file in root.glob("jobs/*/*/result.json"):
            trial = json.loads(file.read_text())
            scores.append((trial["task_name"], trial["exception_info"] or trial["verifier_result"]["rewards"]["reward"]))
            if scores[-1][1] != (agent == "oracle"):
                print(scores[-1], *(log.read_text() for log in file.parent.glob("*/*.txt")), sep="\n")
        self.assertCountEqual(scores, [(name, agent == "oracle") for name in tasks] * attempts)

    def both(self, provider, tasks):
        for agent in ("oracle", "nop"):
            with self.subTest(provider=provider, agent=agent):
                self.score(provider, tasks, agent)


class Quick(Harbor):
    def test_through_e2b(self):
        self.both(E2B, {LONG_NAME: PLAIN[LONG_NAME]})

    def test_through_kiln(self):
        self.score(KILN, {"multi-stage": DEMANDING["multi-stage"]}, "oracle")


class Tasks(Harbor):
    def test_through_e2b(self):
        self.both(E2B, PLAIN)

    def test_through_kiln(self):
        self.both(KILN, PLAIN | DEMANDING)


class Crowd(Harbor):
    def test_twenty_trials_at_once(self):
        for provider in (E2B, KILN):
            with self.subTest(provider):
                self.score(provider, {LONG_NAME: PLAIN[LONG_NAME]}, "oracle", attempts=20, at_once=20)
