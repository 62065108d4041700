"""Equal builds through the Python SDK, in two runs with a restart of the node between them."""

import json
import pathlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from common import SLOW
from e2b import BuildInfo, Template


def at_once(build, count):
    """Each caller has its own copy of the files, as the trials of an evaluation do."""

    def one(number):
        with tempfile.TemporaryDirectory() as folder:
            (pathlib.Path(folder) / "note").write_text("copied")
            recipe = Template(file_context_path=folder).from_template("shell").copy("note", "/", user="0")
            recipe = recipe.run_cmd("echo under way; sleep 2; cat /proc/sys/kernel/random/uuid >/drawn")
            return build(recipe, f"equal-{number % 2}", cpu_count=1, memory_mb=128, **SLOW)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(one, range(count)))


def log_until(build, reached):
    while not reached(status := Template.get_build_status(build)):
        assert status.status.value in ("waiting", "building"), status
        time.sleep(0.2)
    return "\n".join(entry.message for entry in status.log_entries)


if sys.argv[1] == "begin":
    begun = at_once(Template.build_in_background, 6)
    log_until(begun[0], lambda status: any(entry.message.strip() == "under way" for entry in status.log_entries))
    print(json.dumps([vars(build) for build in begun]))
else:
    for fields in json.loads(sys.argv[2]):
        log = log_until(BuildInfo(**fields), lambda status: status.status.value == "ready")
        assert "The node has restarted" in log and "Capturing the snapshot" in log, log
    at_once(Template.build, 20)
