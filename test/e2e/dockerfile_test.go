package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

// project writes files, by name, into a new folder.
func project(t testing.TB, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

// build runs `kiln template build`, and returns what it logged too.
func (n *testNode) build(t testing.TB, args ...string) (built api.Template, log string) {
	t.Helper()
	stdout, log, status := n.kiln(t, "", append([]string{"template", "build", "--json"}, args...)...)
	if status != 0 {
		t.Fatalf("the build ended with status %d:\n%s", status, log)
	}
	check(t, json.Unmarshal([]byte(stdout), &built))
	return built, log
}

// capable is a busybox that shows its capabilities when it is run.
func capable(t testing.TB, name string, capability int) img.Entry {
	return img.HostFile(name+"/grep", testenv.Program(t, "busybox")).Capability(capability)
}

// setcap returns this machine's setcap with its libraries, as a command and as files.
func setcap(t testing.TB) (command string, layer img.Layer) {
	program := testenv.Program(t, "setcap")
	layer = img.Layer{img.HostFile("tools/setcap", program)}
	for _, pattern := range []string{"ld-linux-*.so.?", "libc.so.6", "libcap.so.2"} {
		found := must(filepath.Glob("/usr/lib/*-linux-gnu/" + pattern))(t)
		if len(found) == 0 {
			t.Fatalf("this machine has no %s", pattern)
		}
		layer = append(layer, img.HostFile("tools/"+filepath.Base(found[0]), found[0]))
	}
	return "/tools/ld-linux-* --library-path /tools /tools/setcap", layer
}

// One build, since each costs two boots, for the faults that users of other builders have
// met: settings, capabilities, deleted files, COPY, and what an overlay hides.
func TestADockerfileKeepsSettingsFilesAndMetadata(t *testing.T) {
	n := shared(t)
	setcap, tools := setcap(t)
	base := img.New(append(vmmtest.BusyboxLayer(t),
		img.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:70000:500::/srv:/bin/sh\n"), img.File("etc/group", "staff:x:500:\n"),
		img.File("usr/lib/old", "old"), img.Symlink("lib", "usr/lib"), capable(t, "base", unix.CAP_NET_BIND_SERVICE),
		img.File("one", "linked"), img.Hardlink("far/two", "one"), img.File("tree/a/b/leaf", "leaf"), img.File("e/old", ""),
	), tools)
	base.Env = []string{"PATH=/bin", "A=base", "B=base"}
	dir := project(t, map[string]string{
		"a": "a", "b": "b", "rootfs/etc/new": "new", "rootfs/lib/new": "new", "ignored": "", ".dockerignore": "\ufeff# none of\r\n\r\nignored\r\n",
		"Dockerfile": "\ufeff" + strings.ReplaceAll(`# syntax=docker/dockerfile:1
from `+base.Push(t, img.MemoryRegistry(t, nil), "base:v1")+`
run <<END
set -e
mkdir d run-step; touch d/old gone
cp /bin/busybox run-step/grep; `+setcap+` cap_net_raw+ep run-step/grep
touch setuid; chmod 4755 setuid
echo ' twice' >>one
mv tree moved
sleep 1000 &
END
COPY a b /new/
COPY rootfs/ /
COPY . /context
RUN rm -r d e gone && mkdir d e && touch d/new e/new && mv moved/a moved/again && \
    cat far/two lib/new new/a >seen && ! pidof sleep
ENV A=image B=image C=image PATH=/opt/bin:$PATH
USER app
WORKDIR /srv/work
RUN echo "$A $PATH $HOME $(id -u) $(pwd)" >step
`, "\n", "\r\n"),
	})
	n.build(t, "field", dir)

	b := n.create(t, api.CreateRequest{Template: "field", Env: map[string]string{"B": "sandbox", "C": "sandbox"}})
	for range 2 {
		result := must(b.exec(api.ExecRequest{Shell: "echo $A $B $C $PATH; id; pwd; cat step", Env: map[string]string{"C": "command"}}))(t)
		equal(t, "the settings", result.Stdout,
			"image sandbox command /opt/bin:/bin\nuid=70000(app) gid=500(staff) groups=500(staff)\n/srv/work\nimage /opt/bin:/bin /srv 70000 /srv/work\n")
		b.cycle()
	}
	b.expect("for p in base run-step; do /$p/grep CapEff /proc/self/status; done; stat -c %a /setuid",
		"CapEff:\t0000000000000400\nCapEff:\t0000000000002000\n4755")
	b.expect("find /d /e /gone /tree /moved -type f 2>/dev/null; find / -xdev -name '.wh.*' 2>/dev/null; true", "/d/new\n/e/new\n/moved/again/b/leaf")
	b.expect("echo /new/* /usr/lib/* /etc/[np]* /context/*; readlink /lib",
		"/new/a /new/b /usr/lib/new /usr/lib/old /etc/new /etc/passwd /context/Dockerfile /context/a /context/b /context/rootfs\nusr/lib")
	b.expect("cat /far/two /seen; stat -c ' %h' /one", "linked twice\nlinked twice\nnewa 2")
	// All of that is on the image, and none on the sandbox's own disk.
	b.expect(`test "$(df -k / | awk 'NR == 2 { print $3 }')" -lt 1024 && echo empty`, "empty")
}
