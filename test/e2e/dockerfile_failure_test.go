package e2e

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestADockerfileBuildThatFailsLeavesNothing(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	former := must(n.GetTemplate(t.Context(), busybox))(t)
	must(n.TagTemplate(t.Context(), busybox, "parent"))(t)
	const from, hang = "FROM busybox:parent\n", "RUN echo under way; sleep 10000\n"
	try := func(ctx context.Context, request api.BuildRequest, text string, underWay func()) error {
		request.Name, request.Dockerfile = busybox, &api.Dockerfile{Text: from + text}
		return failure(n.BuildTemplate(ctx, request, nil, func(line string) {
			if line == "  under way" && underWay != nil {
				underWay()
			}
		}))
	}
	for name, fail := range map[string]func(*testing.T){
		"a step fails": func(t *testing.T) {
			err := try(t.Context(), api.BuildRequest{}, "\nRUN echo the reason >&2; exit 3\n", nil)
			wantError(t, err, api.CodeBuildFailed, "Dockerfile:3: RUN echo", "status 3", "ended with:\nthe reason")
		},
		"the command is interrupted": func(t *testing.T) {
			cmd := n.command(t.Context(), "template", "build", busybox, project(t, map[string]string{"Dockerfile": from + hang}))
			log := must(cmd.StderrPipe())(t)
			check(t, cmd.Start())
			for lines := bufio.NewScanner(log); lines.Text() != "  under way"; {
				if !lines.Scan() {
					t.Fatal("the build ended by itself")
				}
			}
			check(t, cmd.Process.Signal(os.Interrupt))
			_, _ = io.Copy(io.Discard, log)
			if cmd.Wait() == nil {
				t.Error("the command succeeded")
			}
		},
		"it times out": func(t *testing.T) {
			wantError(t, try(t.Context(), api.BuildRequest{TimeoutSeconds: 4}, hang, nil), api.CodeBuildFailed, "timed out after 4s")
		},
		"it fills its disk": func(t *testing.T) {
			err := try(t.Context(), api.BuildRequest{Builder: api.Size{DiskBytes: 64 << 20}}, "RUN fallocate -l 50M /most; cat /dev/zero >/rest\n", nil)
			wantError(t, err, api.CodeBuildFailed, "Dockerfile:2: ", "raise --build-disk")
		},
		"the node crashes": func(t *testing.T) {
			if try(t.Context(), api.BuildRequest{}, hang, func() { n.stop(syscall.SIGKILL) }) == nil || n.running() {
				t.Fatal("the build ended before the crash")
			}
			n.start(t)
		},
		"its program fails": func(t *testing.T) {
			err := try(t.Context(), api.BuildRequest{Autostart: true}, "CMD echo no port; exit 4\nHEALTHCHECK CMD false\n", nil)
			wantError(t, err, api.CodeBuildFailed, "status 4", "no port")
		},
		"it has no program": func(t *testing.T) {
			wantError(t, try(t.Context(), api.BuildRequest{Autostart: true}, "", nil), api.CodeInvalidRequest, "no ENTRYPOINT or CMD")
		},
	} {
		t.Run(name, func(t *testing.T) {
			fail(t)
			n.wantNoStrays(t)
			equal(t, "the entries of the cache", n.entries("steps/partial")+n.entries("steps/v2"), 0)
			equal(t, "the build that has the name", must(n.GetTemplate(t.Context(), busybox))(t).BuildID, former.BuildID)
		})
	}
	n.create(t, api.CreateRequest{Template: busybox}).expect("echo sound", "sound")
}

func TestADockerfileBuildGivesWayWhenTheNodesDiskFills(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	dir, _ := smallDisk(t)
	n := newNode(t, "")
	n.dataDir = dir + "/data"
	n.start(t)
	request := api.BuildRequest{Name: "large", Dockerfile: &api.Dockerfile{Text: "FROM scratch\nCOPY . /\nRUN echo under way; sleep 10000\n"}}
	_, err := n.BuildTemplate(t.Context(), request, bytes.NewReader(vmmtest.BusyboxLayer(t).Tar(t)), func(line string) {
		if line == "  under way" {
			equal(t, "the cached steps", n.entries("steps/v2/tenant-default"), 1)
			fill(t, dir+"/filler", 100<<20)
		}
	})
	wantError(t, err, api.CodeDiskPressure, "Dockerfile:3: ")
	n.wantNoStrays(t)
	eventually(t, func() error {
		if n.entries("steps/v2/tenant-default") > 0 {
			return errors.New("the cache has not made way")
		}
		return nil
	})
}

func TestADockerfileStartsItsProgram(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	dir := project(t, map[string]string{"site/index.html": "hello", "Dockerfile": `FROM ` + busybox + `
COPY site /site
WORKDIR /site
USER 1000
ENTRYPOINT ["httpd", "-f"]
CMD ["-p", "8080"]
HEALTHCHECK CMD wget -q -O /dev/null 127.0.0.1:8080 && true
`})
	_, log := n.build(t, "started", dir, "--autostart")
	wantText(t, log, `Starting: ["httpd","-f","-p","8080"]`, `Waiting for: ["/bin/sh","-c","wget -q -O /dev/null 127.0.0.1:8080 && true"]`)
	n.create(t, api.CreateRequest{Template: "started"}).expect("wget -q -O - 127.0.0.1:8080; stat -c ' %u' /proc/$(pidof httpd)", "hello 1000")

	// A child inherits the settings, and what is started is its own.
	_, log, status := n.kiln(t, "FROM started\nENTRYPOINT echo listening elsewhere; sleep 1000\n",
		"template", "build", "child", dir, "-f", "-", "--autostart", "--ready-timeout", "5s")
	equal(t, "the status when the program never gets ready", status, 1)
	_, reason, _ := strings.Cut(log, "did not get ready")
	wantText(t, reason, "did not succeed within 5s", "listening elsewhere")
}
