"""Volumes and sizes through the Python SDK."""

import asyncio
import io

import e2b
from common import SLOW, Case, sh
from e2b import AsyncVolume, Template, Volume


class Volumes(Case):
    def volume(self, name):
        volume = Volume.create(name)
        self.addCleanup(Volume.destroy, volume.volume_id)
        return volume

    def test_files_with_no_sandbox(self):
        volume = self.volume("python-files")
        self.assertIn("python-files", [v.name for v in Volume.list()])
        made = volume.make_dir("/a/b", force=True, uid=1000, mode=0o750, **SLOW)
        self.assertEqual((made.path, made.type, made.uid, made.mode), ("/a/b", e2b.VolumeFileType.DIRECTORY, 1000, 0o750))
        volume.write_file("/a/b/é f", "text")
        volume.write_file("/raw", io.BytesIO(bytes(range(256))))
        again = Volume.connect(volume.volume_id)
        self.assertEqual(again.read_file("/a/b/é f"), "text")
        self.assertEqual(b"".join(again.read_file("/raw", format="stream")), bytes(range(256)))
        self.assertEqual(asyncio.run(self.read_async(volume.volume_id, "/a/b/é f")), "text")
        self.assertEqual(sorted(e.path for e in volume.list("/", depth=2)), ["/a", "/a/b", "/raw"])
        self.assertEqual(volume.update_metadata("/raw", mode=0o600).mode, 0o600)
        self.assertEqual(volume.get_info("/raw").size, 256)
        with self.assertRaises(e2b.VolumeException):
            volume.write_file("/raw", "not forced", force=False)
        volume.remove("/a")
        self.assertEqual((volume.exists("/a"), volume.exists("/raw")), (False, True))
        with self.assertRaises(e2b.NotFoundException):
            volume.read_file("/a")
        self.assertEqual((Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)), (True, False))

    async def read_async(self, volume_id, path):
        return await (await AsyncVolume.connect(volume_id)).read_file(path)

    def test_mounts(self):
        volume = self.volume("python-mounts")
        volume.write_file("/given", "api\n", **SLOW)
        one, other = self.create(volume_mounts={"/mnt/data": volume}), self.create(volume_mounts={"/home/user/v": volume.name})
        self.assertEqual(one.get_info().volume_mounts, [{"name": volume.name, "path": "/mnt/data"}])
        sh(one, "echo one >>/mnt/data/given")
        other.files.write("v/made", "other")
        self.assertEqual(sh(other, "cat v/given"), "api\none")
        self.assertEqual(volume.read_file("/made"), "other")

    def test_sizes(self):
        Template.build(Template().from_base_image(), "sdk-sized", cpu_count=1, memory_mb=256, max_cpu_count=2, max_memory_mb=1024, **SLOW)
        self.addCleanup(Template.delete, "sdk-sized")
        box = self.create("sdk-sized", cpu_count=2, memory_mb=384)
        self.assertEqual(sh(box, "nproc"), "2")
        box.pause()
        box.connect(on_resume={"action": "restore", "memory_mb": 1024}, **SLOW)
        self.assertGreater(int(sh(box, "free -m | awk '/Mem/ { print $2 }'")), 900)
        self.assertEqual((box.get_info().cpu_count, box.get_info().memory_mb), (2, 1024))
