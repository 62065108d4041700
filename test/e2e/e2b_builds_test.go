package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	img "github.com/kilnvm/kiln/test/testimage"
)

// The node has room for one build.
func TestE2BBuildsJoinAndOutliveTheNode(t *testing.T) {
	sdkFolder(t)
	n := newNode(t, "[admission]\ncpus = 1\ncpu_overcommit = 1\n[builds]\nmemory = '128MiB'\ndisk = '64MiB'\n")
	n.start(t)
	bash := img.File("bin/bash", "#!/bin/sh\nexec /bin/sh \"$@\"\n").Mode(0o755)
	must(n.bake(t, api.BuildRequest{Name: "shell"}, img.New(append(vmmtest.BusyboxLayer(t), bash)).Archive(t)))(t)

	begun := n.sdk(t, "python equal_builds.py begin")
	n.stop(syscall.SIGKILL)
	n.start(t)
	n.sdk(t, `python equal_builds.py end "$BEGUN"`, "BEGUN="+begun)

	var seen [2]string
	for i := range seen {
		name := fmt.Sprint("equal-", i)
		equal(t, "the builds of "+name, len(must(n.ListBuilds(t.Context(), name))(t)), 1)
		b := n.create(t, api.CreateRequest{Template: name})
		seen[i] = b.sh("cat /note /drawn")
		check(t, n.DeleteSandbox(t.Context(), b.ID))
	}
	wantText(t, seen[0], "copied", "-")
	equal(t, "what RUN drew for the other name", seen[1], seen[0])
}

func TestABuildOfE2BSaysThatItsLoginWasNotKept(t *testing.T) {
	const password = "a-password-of-the-registry"
	var asked atomic.Bool
	registry := img.MemoryRegistry(t, func(http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, given, _ := r.BasicAuth(); given == password {
				asked.Store(true)
				<-r.Context().Done()
			}
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		})
	})
	n := newNode(t, "")
	n.start(t)
	var answer struct {
		BuildID, Status string
		Reason          struct{ Message string }
	}
	call := func(method, path, body string) {
		_ = json.Unmarshal([]byte(n.ask(t, n.key, method, path, body).body), &answer)
	}
	call(http.MethodPost, "/v3/templates", `{"name": "private"}`)
	build := "/templates/private/builds/" + answer.BuildID
	call(http.MethodPost, "/v2"+build, fmt.Sprintf(`{"fromImage": "%s/private:v1", "fromImageRegistry": {"type": "registry", "username": "me", "password": %q}}`, registry.Host, password))
	eventually(t, func() error {
		if !asked.Load() {
			return fmt.Errorf("the registry has not seen the login")
		}
		return nil
	})
	if found := n.search(t, password); len(found) > 0 {
		t.Errorf("the password is in %v", found)
	}
	n.stop(syscall.SIGTERM)
	n.start(t)
	eventually(t, func() error {
		if call(http.MethodGet, build+"/status", ""); answer.Status != "error" || !strings.Contains(answer.Reason.Message, "keeps no registry's login") {
			return fmt.Errorf("the build is %+v", answer)
		}
		return nil
	})
}
