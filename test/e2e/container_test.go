package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

// containerFacts prints what a runtime has set up, a fact to a line.
const containerFacts = `
awk '{ print "mount", $2, $3 }' /proc/mounts | grep -E '^mount /(proc|sys|dev|dev/(pts|shm|mqueue)) ' | sed 's/devtmpfs/tmpfs/'
for file in /dev/* /dev/pts/ptmx; do [ -L $file ] && echo link $file || stat -c 'device %n %F %a %t:%T' $file; done | grep -v 'link /dev/ptmx'
for name in net/ipv4/ping_group_range net/ipv4/ip_unprivileged_port_start; do echo sysctl $name $(cat /proc/sys/$name); done
for name in PATH HOME OWN; do echo variable $name $(env | grep ^$name=); done
[ "$HOSTNAME" = $(hostname) ] && grep -q $(hostname) /etc/hostname && echo has its name
grep -q localhost /etc/hosts && echo has localhost
grep -q ' / ' /etc/mtab && echo has mtab
echo umask $(umask) folder $PWD $(id)
grep SigBlk /proc/self/status
stat -c 'file %n %u:%g %a' /run/app /run/app/kept /var/lib/docker/kept /data
echo written >/run/app/pid && cat /run/app/pid
timeout 1 nc -l -p 80 </dev/null 2>&1 | grep -c denied | sed 's/^/refused low ports: /'
echo limit files $(ulimit -Sn); echo limit stack $(ulimit -Ss); echo limit locked $(ulimit -Sl)`

func containerImage(t testing.TB) string {
	image := img.New(vmmtest.BusyboxLayer(t), img.Layer{
		img.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n"), img.File("etc/group", "root:x:0:\nusers:x:100:\nextra:x:7:app\n"),
		img.Dir("run/app").Owner(1000, 100).Mode(0o750), img.File("run/app/kept", "").Owner(1000, 7).Mode(0o640),
		img.File("var/lib/docker/kept", ""), img.Dir("work").Owner(1000, 100),
	})
	image.User, image.WorkingDir, image.Env = "app", "/work", []string{"OWN=yes", "PATH=/opt/bin:/bin"}
	config := must(image.V1(t).ConfigFile())(t).Config
	config.Volumes = map[string]struct{}{"/data": {}}
	return img.Layout(t, must(mutate.Config(image.V1(t), config))(t))
}

// Podman with runc is the judge. It is given the two sysctls that Docker sets, and no network.
func TestASandboxHasWhatAContainerHas(t *testing.T) {
	testenv.Slow(t)
	notInLab(t, "podman")
	n, image, dir := shared(t), containerImage(t), t.TempDir()
	if os.Geteuid() != 0 {
		t.Skip("needs root, to run a container")
	}
	// Without low limits, it would need the right to raise this process's.
	podman := exec.CommandContext(t.Context(), testenv.Program(t, "podman"), "--root", dir, "--runroot", must(os.MkdirTemp(scratch, ""))(t), "--storage-driver=vfs",
		"--runtime", testenv.Program(t, "runc"), "--cgroup-manager=cgroupfs", "--events-backend=none", "run", "--rm", "--quiet", "--network=none",
		"--ulimit=nofile=4096", "--ulimit=nproc=4096", "--sysctl=net.ipv4.ping_group_range=0 2147483647", "--sysctl=net.ipv4.ip_unprivileged_port_start=0",
		"oci:image", "sh", "-c", containerFacts)
	podman.Dir, podman.Stderr = t.TempDir(), t.Output()
	check(t, os.Symlink(strings.TrimPrefix(image, "oci:"), filepath.Join(podman.Dir, "image"))) // it takes the path for a name
	judged := strings.Split(strings.TrimSpace(string(must(podman.Output())(t))), "\n")

	must(n.bake(t, api.BuildRequest{Name: "as-container"}, image))(t)
	ours := "\n" + n.create(t, api.CreateRequest{Template: "as-container"}).sh(containerFacts) + "\n"
	if len(judged) < 30 {
		t.Fatalf("podman gave only %q", judged)
	}
	for _, fact := range judged {
		// A limit is the host's, and a sandbox's need only be as high.
		if words := strings.Fields(fact); words[0] == "limit" {
			_, rest, _ := strings.Cut(ours, "\nlimit "+words[1]+" ")
			got, _ := strconv.Atoi(strings.Fields(rest)[0])
			if want, _ := strconv.Atoi(words[2]); got < min(want, 8192) {
				t.Errorf("a container has the %s, and a sandbox %d", fact, got)
			}
		} else if !strings.Contains(ours, "\n"+fact+"\n") {
			t.Errorf("a container has %q", fact)
		}
	}
	if t.Failed() {
		t.Log("a sandbox has:", ours)
	}
}

func TestWhatAnImageHasIsNotHiddenByAMount(t *testing.T) {
	n := shared(t)
	must(n.bake(t, api.BuildRequest{Name: "covered"}, containerImage(t)))(t)
	for _, boot := range []bool{false, true} {
		b := n.create(t, api.CreateRequest{Template: "covered", Boot: boot})
		b.expect("echo 1 >/run/app/pid; echo $(stat -c '%u:%g %a' /run/app /run/app/kept /var/lib/docker/kept /data) $(stat -fc %T /run)",
			"1000:100 750 1000:7 640 0:0 644 1000:100 755 tmpfs")
	}
	// More than the memory for /run holds stays on the disk.
	large := img.New(vmmtest.BusyboxLayer(t), img.Layer{img.File("run/large", strings.Repeat("x", 20<<20))})
	must(n.bake(t, api.BuildRequest{Name: "covered"}, large.Layout(t)))(t)
	n.create(t, api.CreateRequest{Template: "covered"}).expect("wc -c </run/large; ls /run/kiln-ca/ca.crt", "20971520\n/run/kiln-ca/ca.crt")
}

func TestARelativePathMeansOneFolder(t *testing.T) {
	n, users := shared(t), img.Layer{img.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n"), img.Dir("root"), img.Dir("home/app")}
	for name, c := range map[string]struct {
		workdir, label string
		folders        map[string]string // by user
	}{
		"stated": {"/work", "", map[string]string{"": "/work", "root": "/work", "5": "/work"}},
		"homes":  {"/home/app", "~", map[string]string{"": "/home/app", "root": "/root", "5": "/"}},
	} {
		image := img.New(vmmtest.BusyboxLayer(t), users).V1(t)
		config := must(image.ConfigFile())(t).Config
		config.User, config.WorkingDir, config.Labels = "app", c.workdir, map[string]string{api.WorkdirLabel: c.label}
		must(n.bake(t, api.BuildRequest{Name: name}, img.Layout(t, must(mutate.Config(image, config))(t))))(t)
		b := n.create(t, api.CreateRequest{Template: name})
		for user, folder := range c.folders {
			dir := "of" + user
			check(t, n.WriteFile(t.Context(), b.ID, dir+"/written", strings.NewReader("1 "), api.AsUser(user)))
			n.cli(t, "cp", "--user", user, project(t, map[string]string{"copied": "2 "})+"/copied", b.ID+":"+dir)
			equal(t, "the path", must(n.StatFile(t.Context(), b.ID, dir, api.AsUser(user)))(t).Path, filepath.Join(folder, dir))
			result := must(b.exec(api.ExecRequest{Shell: "cat written copied; pwd", Workdir: dir, User: user}))(t)
			equal(t, name+", as "+user, result.Stdout+result.Stderr, "1 2 "+filepath.Join(folder, dir)+"\n")
		}
	}
}

func TestHolesCostABuildNothing(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	// The second is the lastlog of a user whose id is a thousand million.
	built, _ := n.build(t, "holey", project(t, map[string]string{"Dockerfile": `FROM busybox AS first
RUN truncate -s 3G /empty && for at in 0 1 2 3 4 292; do echo $at | dd of=/log bs=1 seek=${at}000000000 conv=notrunc; done
FROM busybox
COPY --from=first /empty /log /
RUN echo more >>/log`}))
	again, _ := n.build(t, "holey-again", project(t, map[string]string{"Dockerfile": "FROM holey\nRUN true"}))
	for _, template := range []api.Template{built, again} {
		b := n.create(t, api.CreateRequest{Template: template.BuildID})
		b.expect("echo $(stat -c %s /empty /log) $(tail -c 9 /log) $(dd if=/log bs=1 skip=3000000000 count=1 2>/dev/null); [ $(du -kc /empty /log | tail -1 | cut -f1) -lt 16000 ]",
			"3221225472 292000000009 292 more 3")
	}
	for _, entry := range must(filepath.Glob(filepath.Join(n.dataDir, "*", "v2", "tenant-*", "*")))(t) {
		if info, err := os.Stat(entry); err == nil && info.Size() > 1<<30 {
			t.Errorf("the cache's %s has %d bytes", entry, info.Size())
		}
	}
}

func TestBuildsCountUnderTheirLabels(t *testing.T) {
	n, name := shared(t), strings.Repeat("long-name-", 20)
	n.build(t, name, "--image", vmmtest.Busybox(t), "--no-cache", "--label", "run=built")
	n.create(t, api.CreateRequest{Template: name, Labels: map[string]string{"run": "deleted"}}).delete()
	var usage api.Usage
	check(t, json.Unmarshal([]byte(n.cli(t, "usage", "--by-label", "run", "--json")), &usage))
	used := map[string]bool{}
	for _, line := range usage.Lines {
		used[line.Label] = line.CPUSeconds > 0 && line.MemoryByteSeconds > 0
	}
	equal(t, "what has used time", fmt.Sprint(used), "map[:true built:true deleted:true]")
	wantText(t, n.cli(t, "usage", "--by-label", "run"), "default run=built", "default with no run")
	n.cli(t, "template", "rm", name)
}
