package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

var stepLine = regexp.MustCompile(`(?m)^\[(\d+)/\d+\] .*$`)

// stepsTaken returns the numbers of the steps in a build's log that were not cached.
func stepsTaken(log string) (numbers string) {
	for _, match := range stepLine.FindAllStringSubmatch(log, -1) {
		if !strings.HasSuffix(match[0], "(cached)") {
			numbers += match[1]
		}
	}
	return numbers
}

func TestADockerfileRebuildRepeatsOnlyWhatChanged(t *testing.T) {
	testenv.Slow(t)
	n, secret := newNode(t, ""), rand.Text()
	n.start(t)
	const uuid = "/proc/sys/kernel/random/uuid"
	dir := project(t, map[string]string{"deps": "", "app": "one", "Dockerfile": `
FROM ` + img.New(vmmtest.BusyboxLayer(t)).Push(t, img.MemoryRegistry(t, nil), "base:v1") + `
COPY deps /
RUN --mount=type=secret,id=token --mount=type=secret,id=token,env=TOKEN \
    cat ` + uuid + ` >/installed && test "$TOKEN" = "$(cat /run/secrets/token)" && echo ${#TOKEN} >/length
COPY app /
RUN --mount=type=cache,target=/var/cache/app cat /app >>/var/cache/app/all && cp /var/cache/app/all /history && cat /installed
`})
	build := func(args ...string) (api.Template, string) {
		t.Helper()
		return n.build(t, append(args, dir, "--build-secret", "id=token,src="+project(t, map[string]string{"token": secret})+"/token")...)
	}
	first, firstLog := build("app")
	equal(t, "the steps of the first build", stepsTaken(firstLog), "1234")

	// This node could boot no VM if it wanted to.
	usual := n.config
	n.restartWith(t, strings.Replace(usual, `start_timeout = "5m"`, `start_timeout = "1ns"`, 1))
	same, log := build("app:again", "--tag", "more")
	equal(t, "the steps of an unchanged build", stepsTaken(log), "")
	equal(t, "its id and tags", fmt.Sprint(same.BuildID, same.Tags), fmt.Sprint(first.BuildID, []string{"again", "latest", "more"}))
	_, log, _ = n.kiln(t, "", "template", "build", "app", dir, "--start", "true")
	wantText(t, log, "did not answer within 1ns")

	n.restartWith(t, usual)
	check(t, os.WriteFile(filepath.Join(dir, "app"), []byte("two"), 0o644))
	_, log = build("app")
	equal(t, "the steps after a change of the last COPY", stepsTaken(log), "34")
	b := n.create(t, api.CreateRequest{Template: "app"})
	wantText(t, firstLog, "\n  "+b.sh("cat /installed")+"\n")
	b.expect("cat /length /history; test ! -e /var/cache", fmt.Sprintf("%d\nonetwo", len(secret)))
	if found := n.search(t, secret); len(found) > 0 {
		t.Errorf("the secret is in %v", found)
	}
}

// BenchmarkRebuild times `kiln template build` of a small Python service on base: with
// nothing changed, and for the first time.
func BenchmarkRebuild(b *testing.B) {
	n := withBase(b)
	var dir string
	compare(b, [2]string{"first", "unchanged"}, func(which int) time.Duration {
		if which == 0 {
			dir = project(b, map[string]string{"app.py": "print('" + rand.Text() + "')\n", "Dockerfile": `FROM base
WORKDIR /tmp/app
COPY app.py .
RUN python3 -m compileall -q .
CMD ["python3", "app.py"]
`})
		}
		start := time.Now()
		n.build(b, "rebuilt", dir)
		return time.Since(start)
	})
}
