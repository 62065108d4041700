package e2e

import (
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

func TestAnImageKeepsItsSettingsAndMetadata(t *testing.T) {
	testenv.Slow(t)
	n, program := shared(t), testenv.Program(t, "busybox")
	image := img.New(
		append(vmmtest.BusyboxLayer(t),
			img.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:70000:500::/srv:/bin/sh\n"),
			img.File("etc/group", "staff:x:500:\nextra:x:501:app\n"),
			img.Dir("srv").Owner(70000, 500),
			img.HostFile("opt/bin/grep", program).Capability(unix.CAP_NET_BIND_SERVICE),
			img.File("opt/setuid", "").Mode(0o4755),
			img.File("opt/one", "linked"), img.Hardlink("opt/two", "opt/one"),
			img.File("d/old", ""), img.File("e/old", ""),
		),
		img.Layer{img.Whiteout("d")},
		img.Layer{img.File("d/new", ""), img.Opaque("e"), img.File("e/new", "")},
	)
	image.Env, image.User, image.WorkingDir = []string{"PATH=/opt/bin:/bin", "A=image", "B=image", "C=image"}, "app", "/srv/work"
	must(n.BuildTemplate(t.Context(), api.BuildRequest{Name: "settings", Image: image.Push(t, img.MemoryRegistry(t, nil), "settings:v1")}, nil, func(string) {}))(t)

	b := n.create(t, api.CreateRequest{Template: "settings", Env: map[string]string{"B": "sandbox", "C": "sandbox"}})
	for range 2 {
		result := must(b.exec(api.ExecRequest{Shell: "echo $A $B $C $PATH $HOME; id; pwd", Env: map[string]string{"C": "command"}}))(t)
		equal(t, "the settings", result.Stdout,
			"image sandbox command /opt/bin:/bin /srv\nuid=70000(app) gid=500(staff) groups=500(staff),501(extra)\n/srv/work\n")
		b.cycle()
	}
	b.expect("/opt/bin/grep CapEff /proc/self/status; stat -c %a /opt/setuid", "CapEff:\t0000000000000400\n4755")
	b.expect("ls -A /d /e; find / -xdev -name '.wh.*' 2>/dev/null; true", "/d:\nnew\n\n/e:\nnew")
	root := must(b.exec(api.ExecRequest{User: "0", Shell: "echo ' both' >>/opt/one; cat /opt/two; mv /d /moved; ls /moved"}))(t)
	equal(t, "a hard link and a renamed folder of the image", root.Stdout+root.Stderr, "linked both\nnew\n")
}

// wantRightTime checks that a command which prints the time in seconds agrees with
// the host to within a second, however long the call takes.
func wantRightTime(b box, date ...string) {
	b.t.Helper()
	before := time.Now().Add(-time.Second).Unix()
	result := must(b.exec(api.ExecRequest{Command: append(date, "+%s")}))(b.t)
	after := time.Now().Add(time.Second).Unix()
	if now := must(strconv.ParseInt(strings.TrimSpace(result.Stdout), 10, 64))(b.t); now < before || now > after {
		b.t.Errorf("the guest's time is %d, not between %d and %d", now, before, after)
	}
}

func TestImagesWithoutTheExpectedPrograms(t *testing.T) {
	testenv.Slow(t)
	n, program := shared(t), testenv.Program(t, "busybox")
	loaders := must(filepath.Glob("/lib/ld-musl-*.so.1"))(t)
	if len(loaders) == 0 {
		t.Fatal("musl is not installed; the Makefile's test targets install what they need")
	}
	for name, layer := range map[string]img.Layer{
		"musl":     append(vmmtest.BusyboxLayer(t), img.HostFile(loaders[0], loaders[0]), img.HostFile("date", program)),
		"no-shell": {img.HostFile("date", program)},
	} {
		t.Run(name, func(t *testing.T) {
			must(n.bake(t, api.BuildRequest{Name: name + "-image"}, img.New(layer).Archive(t)))(t)
			n.build(t, name, project(t, map[string]string{"Dockerfile": "FROM " + name + "-image\nRUN [\"/date\"]\n"}))
			b := n.create(t, api.CreateRequest{Template: name})
			wantRightTime(b, "/date")
			check(t, n.WriteFile(t.Context(), b.ID, "/tmp/f", strings.NewReader("content")))
			file := must(n.ReadFile(t.Context(), b.ID, "/tmp/f"))(t)
			defer file.Close()
			equal(t, "the file", string(must(io.ReadAll(file))(t)), "content")
			result, err := b.exec(api.ExecRequest{Shell: loaders[0]})
			if name == "musl" {
				wantText(t, must(result, err)(t).Stderr, "musl libc")
			} else {
				wantError(t, err, api.CodeProgramNotFound, "/bin/sh")
			}
		})
	}
}
