"""Template builds through the Python SDK."""

import pathlib
import tempfile

import e2b
from common import SLOW, Case, sh
from e2b import Template

SMALL = {"cpu_count": 1, "memory_mb": 512, **SLOW}


class Builds(Case):
    def test_a_build_and_its_tags(self):
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "app").mkdir()
        (folder / "app" / "it's $HOME.txt").write_text("copied")
        recipe = (
            Template(file_context_path=folder)
            .from_base_image()
            .set_envs({"GREETING": 'say "hi" \\', "PATH": "/opt/bin:$PATH"})
            .run_cmd("id -un >/built-by\necho second line >>/built-by", user="root")
            .set_user("builder")
            .set_workdir("/home/builder")
            .copy("app", "app", mode=0o750)
            .set_start_cmd('echo "$GREETING" $PATH >started; exec sleep 1d', e2b.wait_for_file("started"))
        )
        log = []
        built = Template.build(recipe, "Sdk-App", tags=["v1", "default"], on_build_logs=lambda entry: log.append(entry.message), **SMALL)
        self.assertIn("built-by", "".join(log))

        box = self.create(f"sdk-app:{built.build_id}")
        self.assertEqual(sh(box, "cat /built-by; id -un; stat -c '%U %a %n' app/*"), "root\nsecond line\nbuilder\nbuilder 750 app/it's $HOME.txt")
        self.assertTrue(box.files.read("started").startswith('say "hi" \\ /opt/bin:/usr/local/sbin:'))

        self.assertEqual(Template.assign_tags("sdk-app:v1", "stable").build_id, built.build_id)
        Template.remove_tags("sdk-app", "v1")
        self.assertEqual(sorted(tag.tag for tag in Template.get_tags("sdk-app")), ["default", "stable"])
        self.assertEqual(Template.get_info("sdk-app").default_build.build_id, built.build_id)
        self.assertEqual([b.build_id for b in Template.list_builds("sdk-app").next_items()], [built.build_id])
        self.assertIn(["sdk-app"], [t.names for t in Template.list().next_items()])
        self.assertEqual((Template.exists("sdk-app"), Template.delete("sdk-app"), Template.exists("sdk-app")), (True, True, False))

    def test_a_failure_names_its_step(self):
        recipe = Template().from_template("base").set_envs({"A": "b"}).run_cmd("echo the cause; exit 7")
        begun = Template.build_in_background(recipe, "sdk-broken", **SMALL)
        self.eventually(lambda: Template.get_build_status(begun).status.value == "error")
        reason = Template.get_build_status(begun).reason
        self.assertEqual(reason.step, "2")
        self.assertIn("the cause", reason.message)
        self.assertFalse(Template.exists("sdk-broken"))
