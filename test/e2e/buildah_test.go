package e2e

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

//go:embed testdata/dockerfiles
var comparisons embed.FS

// A comparison is a file of testdata/dockerfiles. It starts with a word on what it
// covers, and goes on in sections that each start with a line "-- NAME --":
//
//	Dockerfile   in which @BASE@ is an image, @DIR@ the context and @URL@ a server of it
//	buildah      the same in older words, where Debian's buildah does not know the newer
//	context      a script that fills the folder
//	flags        one to a line, as for `docker build`
//	differences  the lines in which the results differ, and after "#" why
type comparison map[string]string

func readComparison(t *testing.T, text string, places *strings.Replacer) comparison {
	c, section := comparison{}, ""
	for line := range strings.Lines(places.Replace(text)) {
		if name, ok := strings.CutPrefix(line, "-- "); ok {
			section = strings.TrimSuffix(name, " --\n")
		} else {
			c[section] += line
		}
	}
	if c["Dockerfile"] == "" {
		t.Fatal("the case has no Dockerfile")
	}
	return c
}

// quickComparisons are those that `make test-long` has time for.
var quickComparisons = []string{"add-archives", "copy-folders", "multi-stage"}

// bud has buildah build as Docker does, with no container runtime.
var bud = []string{"bud", "--isolation=chroot", "--format=docker", "--cap-add=MKNOD", "--identity-label=false", "--tls-verify=false"}

func TestDockerfilesGiveWhatBuildahGives(t *testing.T) {
	testenv.Slow(t)
	if os.Geteuid() != 0 {
		t.Skip("needs root, for buildah's chroot and to mount the disks")
	}
	notInLab(t, "buildah; `make test-buildah` runs this")
	setcap, tools := setcap(t)
	base := img.New(append(vmmtest.BusyboxLayer(t),
		img.Dir("etc"), img.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
		img.File("etc/group", "root:x:0:\napp:x:1000:\nstaff:x:50:app\n"), img.Dir("tmp").Mode(0o1777), img.Dir("root").Mode(0o700),
		img.Dir("usr"), img.Dir("usr/lib"), img.File("usr/lib/old", "old"), img.Symlink("lib", "usr/lib"),
		img.Dir("data").Owner(1000, 50).Mode(0o2750), img.File("data/one", "linked").Xattr("user.note", "kept"), img.Hardlink("data/two", "data/one"),
		img.Dir("data/sub"), img.File("data/sub/leaf", "leaf").Capability(unix.CAP_NET_BIND_SERVICE),
		img.Dir("tools"), img.File("tools/cap", "#!/bin/sh\nexec "+setcap+" \"$@\"\n").Mode(0o755),
	), tools)
	base.Env, base.Cmd = []string{"PATH=/bin", "FROM_BASE=yes"}, []string{"sh"}
	ref := base.Push(t, img.MemoryRegistry(t, nil), "base:v1")

	contexts := t.TempDir()
	web := httptest.NewServer(http.FileServer(http.Dir(contexts)))
	defer web.Close()
	n := newNode(t, fmt.Sprintf("[egress]\nallow = [%q]\nopen = [%[1]q]\n", web.Listener.Addr()))
	n.start(t)
	storage := t.TempDir()
	buildah := func(t *testing.T, args ...string) string {
		t.Helper()
		return output(t, "", "env", append([]string{
			"TMPDIR=" + storage, testenv.Program(t, "buildah"), "--storage-driver=vfs", "--root=" + storage + "/root", "--runroot=" + storage + "/run",
		}, args...)...)
	}

	for _, file := range must(fs.Glob(comparisons, "testdata/dockerfiles/*.txt"))(t) {
		name := strings.TrimSuffix(filepath.Base(file), ".txt")
		t.Run(name, func(t *testing.T) {
			if os.Getenv("KILN_TEST_BUILDAH") == "" && !slices.Contains(quickComparisons, name) {
				t.Skip("is left to `make test-buildah`")
			}
			dir := filepath.Join(contexts, name)
			c := readComparison(t, string(must(comparisons.ReadFile(file))(t)), strings.NewReplacer("@BASE@", ref, "@URL@", web.URL+"/"+name, "@DIR@", dir))
			check(t, os.Mkdir(dir, 0o755))
			output(t, dir, "sh", "-ec", "umask 022\n"+c["context"])
			files := project(t, map[string]string{"ours": c["Dockerfile"], "theirs": cmp.Or(c["buildah"], c["Dockerfile"])})
			flags := strings.Fields(c["flags"])

			image := "localhost/case:" + name
			buildah(t, slices.Concat(bud, []string{"-t", image, "-f", files + "/theirs"}, flags, []string{dir})...)
			container := buildah(t, "from", "--pull=never", image)
			var theirs struct {
				Docker struct{ Config api.ImageConfig }
			}
			check(t, json.Unmarshal([]byte(buildah(t, "inspect", "--type=image", image)), &theirs))
			want := describeImage(t, buildah(t, "mount", container), theirs.Docker.Config)

			for i, flag := range flags {
				flags[i] = strings.Replace(flag, "--secret", "--build-secret", 1)
			}
			built, _ := n.build(t, append([]string{"compared", dir, "-f", files + "/ours"}, flags...)...)
			mounted := t.TempDir()
			output(t, "", "mount", "-o", "loop,ro", filepath.Join(n.dataDir, "snapshots", built.BuildID, vmm.BaseFile), mounted)
			defer func() { check(t, unix.Unmount(mounted, 0)) }()
			got := describeImage(t, mounted, *built.Config)

			stated := slices.DeleteFunc(strings.Split(c["differences"], "\n"), func(line string) bool { return line == "" || line[0] == '#' })
			if found := slices.Concat(only("kiln: ", got, want), only("buildah: ", want, got)); !slices.Equal(found, stated) {
				t.Errorf("the results differ in:\n%s\n\nbut were meant to differ in:\n%s", strings.Join(found, "\n"), strings.Join(stated, "\n"))
			}
			check(t, n.DeleteTemplate(t.Context(), "compared"))
		})
	}
}

// output runs a program that must succeed.
func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &stdout, &stderr
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s %q: %v\n%s%s", program, args, err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String())
}

func only(label string, these, notThose []string) (lines []string) {
	for _, line := range these {
		if !slices.Contains(notThose, line) {
			lines = append(lines, label+line)
		}
	}
	return lines
}

// buildahsOwn are the mount points that buildah's RUN leaves behind, and ext4's own folder.
var buildahsOwn = []string{"/dev", "/proc", "/run", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/lost+found"}

// describeImage has a line for each setting and each file, with all but its times.
func describeImage(t *testing.T, root string, config api.ImageConfig) (lines []string) {
	slices.Sort(config.Env)
	var settings map[string]json.RawMessage
	check(t, json.Unmarshal(must(json.Marshal(config))(t), &settings))
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		lines = append(lines, fmt.Sprintf("%s %s", name, settings[name]))
	}
	firstNames := map[uint64]string{}
	check(t, filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		name := strings.TrimPrefix(file, root)
		if err != nil || name == "" || slices.Contains(buildahsOwn, name) {
			return err
		}
		info := must(entry.Info())(t)
		st := info.Sys().(*syscall.Stat_t)
		line := fmt.Sprintf("%s %v %d:%d", name, info.Mode(), st.Uid, st.Gid)
		switch {
		case info.Mode().IsRegular() && info.Size() < 200:
			line += fmt.Sprintf(" %q", must(os.ReadFile(file))(t))
		case info.Mode().IsRegular():
			line += fmt.Sprintf(" %x", sha256.Sum256(must(os.ReadFile(file))(t)))
		case info.Mode()&fs.ModeSymlink != 0:
			line += " -> " + must(os.Readlink(file))(t)
		case info.Mode()&fs.ModeDevice != 0:
			line += fmt.Sprintf(" %d,%d", unix.Major(st.Rdev), unix.Minor(st.Rdev))
		}
		if first, ok := firstNames[st.Ino]; ok {
			line += " linked to " + first
		} else {
			firstNames[st.Ino] = name
		}
		buffer := make([]byte, 4<<10)
		attributes := strings.FieldsFunc(string(buffer[:must(unix.Llistxattr(file, buffer))(t)]), func(r rune) bool { return r == 0 })
		for _, attribute := range slices.Sorted(slices.Values(attributes)) {
			line += fmt.Sprintf(" %s=%x", attribute, buffer[:must(unix.Lgetxattr(file, attribute, buffer))(t)])
		}
		lines = append(lines, line)
		return nil
	}))
	return lines
}
