package e2e

import (
	"encoding/base64"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

func TestADockerfileFetchesUnderItsPolicy(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	allowed, other := serveWitness(w.listen(t, "203.0.113.10:80"), "A"), serveWitness(w.listen(t, "203.0.113.20:80"), "B")
	otherRegistry := serveWitness(w.listen(t, "203.0.113.20:443"), "B")
	w.resolve("a.test", "203.0.113.10")
	w.resolve("b.test", "203.0.113.20")
	n := w.newNode(t, "")
	n.start(t)
	n.publishBusybox(t)
	c := n.customer(t, "fetcher", api.Quota{})
	build := func(text string) error {
		request := api.BuildRequest{Name: "fetched", Dockerfile: &api.Dockerfile{Text: text}, Egress: &api.EgressPolicy{Allow: []string{"a.test"}}}
		return failure(c.BuildTemplate(t.Context(), request, nil, nil))
	}
	wantError(t, build("FROM b.test/image\n"), api.CodeImageDenied, "Dockerfile:1: ", "egress policy")
	wantError(t, build("FROM scratch\nCOPY --from=b.test/image / /\n"), api.CodeImageDenied, "Dockerfile:2: ", "egress policy")
	wantError(t, build("FROM scratch\nADD http://b.test/file /\n"), api.CodeForbidden, "Dockerfile:2: ", "egress policy")
	check(t, build(`FROM busybox
ADD http://a.test/added /
RUN wget -q -O /fetched a.test && ! wget -q -T 60 b.test && ! wget -q -T 60 203.0.113.20
RUN --network=none ! wget -q 203.0.113.10 && ping -c 1 127.0.0.1
`))
	c.create(t, api.CreateRequest{Template: "fetched"}).expect("cat /added /fetched", "A serves a.test\nA serves a.test")
	for want, server := range map[int][]*witness{2: {allowed}, 0: {other, otherRegistry}} {
		for _, s := range server {
			connections, _ := s.log()
			equal(t, "a server's connections", len(connections), want)
		}
	}
}

func TestADockerfilesPrivateImageServesOnlyThoseWhoMayPullIt(t *testing.T) {
	testenv.Slow(t)
	registry := img.StartSecureRegistry(t)
	image := img.New(img.Layer{img.File("private", "")}).Push(t, registry, "private:v1")
	auth := base64.StdEncoding.EncodeToString([]byte(registry.Username + ":" + registry.Password))
	loggedIn := project(t, map[string]string{"config.json": fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, registry.Host, auth)})
	n := newNode(t, fmt.Sprintf("[registries.%q]\nca_file = %q\n", registry.Host, registry.CAFile))
	// The node has a login of its own too.
	n.start(t, "DOCKER_CONFIG="+loggedIn)
	owner, stranger := n.customer(t, "owner", api.Quota{}), n.customer(t, "stranger", api.Quota{})
	dir := project(t, map[string]string{"Dockerfile": "FROM " + image + "\nWORKDIR /made\n"})

	t.Setenv("DOCKER_CONFIG", loggedIn)
	owner.build(t, "private", dir)
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	for _, c := range []customer{stranger, owner} {
		_, log, status := c.kiln(t, "", "template", "build", "private", dir)
		equal(t, "the status with no login", status, 1)
		wantText(t, log, "Dockerfile:1: ", "denied access")
	}
	if found := n.search(t, registry.Password, auth); len(found) > 0 {
		t.Errorf("the credentials are in %v", found)
	}

	cached := func() bool {
		return slices.ContainsFunc(must(filepath.Glob(n.dataDir+"/steps/*/*"))(t), func(path string) bool { return filepath.Base(path) == "tenant-owner" })
	}
	equal(t, "the owner has cached steps", cached(), true)
	check(t, n.DeleteTenant(t.Context(), owner.name))
	n.awaitNoTenant(t, owner.name)
	equal(t, "it has once it is deleted", cached(), false)
}
