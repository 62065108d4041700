package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

// A shipment is a template that one of two nodes with the same store has pushed.
type shipment struct {
	from, to *testNode
	// private is listed in the nodes' configuration, and public only admitted by their ceiling.
	private, public *img.Registry
	login           *api.Credentials
	built           *api.Template
	reference       string // by digest, in private
	made            string // what its start command left in the snapshot
}

const shippedSecret = "a value that stays at home"

var boundToken = []api.SecretBinding{{Secret: "TOKEN"}}

func TestPushAndPull(t *testing.T) {
	testenv.Slow(t)
	testenv.Guests(t)
	s := &shipment{private: img.StartSecureRegistry(t), public: img.StartRegistry(t)}
	s.login = &api.Credentials{Username: s.private.Username, Password: s.private.Password}
	config := fmt.Sprintf("store = 'file://%s'\n[secrets]\nkey_file = %q\n[registries.%q]\nca_file = %q\n[egress]\nallow = [%q]\nopen = [%[5]q]\n",
		t.TempDir(), storetest.AgeIdentity(t), s.private.Host, s.private.CAFile, s.public.Host)
	s.from, s.to = newNode(t, config), newNode(t, config)
	s.from.start(t)
	s.to.start(t)
	must(s.from.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: shippedSecret, Hosts: []string{"a.test"}}))(t)
	s.built = s.from.bakeVersion(t, api.BuildRequest{
		Name: "web:v1", Secrets: boundToken, Start: "cat /proc/sys/kernel/random/uuid >/made; sleep 9999", Ready: "test -s /made",
	}, "shipped")
	s.made = s.from.create(t, api.CreateRequest{Template: "web:v1"}).sh("cat /made")

	// The command line has the login, and the nodes have none.
	target, docker := s.private.Host+"/team/web:v1", t.TempDir()
	wantError(t, failure(s.from.PushTemplate(t.Context(), "web:v1", api.PushRequest{Reference: target}, nil)), api.CodeImageDenied, "docker login")
	check(t, os.WriteFile(filepath.Join(docker, "config.json"), fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`,
		s.private.Host, base64.StdEncoding.EncodeToString([]byte(s.login.Username+":"+s.login.Password))), 0o600))
	t.Setenv("DOCKER_CONFIG", docker)
	s.reference = strings.TrimSpace(s.from.show(t, "template", "push", "web:v1", target))
	wantText(t, s.reference, s.private.Host+"/team/web@sha256:")

	t.Run("a like node restores the snapshot", s.aLikeNodeRestoresIt)
	t.Run("the registry learns nothing private", s.nothingPrivateLeaves)
	t.Run("another tenant bakes its own, under its policy", s.anotherTenantBakes)
	t.Run("what is pulled is not trusted", s.alteredArtifactsAreRefused)
	t.Run("another platform bakes its own", s.anotherPlatformBakes)
}

// pull also returns the lines of progress.
func (n *testNode) pull(t *testing.T, request api.PullRequest) (_ *api.Template, log string, _ error) {
	pulled, err := n.PullTemplate(t.Context(), request, func(line string) { log += line + "\n" })
	return pulled, log, err
}

func (n *testNode) pullError(t *testing.T, request api.PullRequest) error {
	return failure(n.PullTemplate(t.Context(), request, nil))
}

func (s *shipment) aLikeNodeRestoresIt(t *testing.T) {
	wantError(t, s.to.pullError(t, api.PullRequest{Reference: s.reference, Name: "web"}), api.CodeImageDenied)
	wantError(t, s.to.pullError(t, api.PullRequest{Reference: s.reference, Name: "web", Credentials: s.login}), api.CodeInvalidRequest, "TOKEN", "--secret")
	equal(t, "the name", s.to.show(t, "template", "pull", s.reference, "--secret", "TOKEN"), "web\n")
	b := s.to.create(t, api.CreateRequest{Template: "web"})
	b.expect(`cat /made /version; echo; pidof sleep | wc -w; echo "${TOKEN%_*}"`, s.made+"\nshipped\n1\nkiln_secret")

	// What a Dockerfile needs of it has come too.
	derived := must(s.to.BuildTemplate(t.Context(), api.BuildRequest{Name: "derived", Dockerfile: &api.Dockerfile{Text: "FROM web"}}, nil, nil))(t)
	equal(t, "the command of a build FROM it", fmt.Sprint(derived.Config.Cmd), "[serve]")

	equal(t, "the name", s.to.cli(t, "template", "pull", s.private.Host+"/team/web:v1", "--secret", "TOKEN"), "web:v1")
	again := must(s.to.GetTemplate(t.Context(), "web:v1"))(t)
	equal(t, "the build of a second pull", again.BuildID+" "+again.Image, b.BuildID+" "+s.reference)
	check(t, s.to.DeleteTemplate(t.Context(), "web"))
}

// download returns what was pushed, with its layers in files.
func (s *shipment) download(t *testing.T) *rootfs.Artifact {
	a := must(rootfs.OpenArtifact(t.Context(), s.reference, rootfs.Options{
		Credentials: (*rootfs.Credentials)(s.login), Registries: map[string]rootfs.Registry{s.private.Host: {CAFile: s.private.CAFile}},
	}))(t)
	defer a.Close()
	for i := range a.Layers {
		a.Layers[i].Path = filepath.Join(t.TempDir(), "layer")
		check(t, a.Read(t.Context(), a.Layers[i], func(r io.Reader) error { return os.WriteFile(a.Layers[i].Path, must(io.ReadAll(r))(t), 0o600) }))
	}
	return a
}

func (s *shipment) nothingPrivateLeaves(t *testing.T) {
	a := s.download(t)
	equal(t, "the layers", len(a.Layers), 2)
	readable, unpacker := a.Config, must(zstd.NewReader(nil))(t)
	defer unpacker.Close()
	for _, layer := range a.Layers {
		content := must(os.ReadFile(layer.Path))(t)
		readable, _ = unpacker.DecodeAll(content, append(readable, content...))
	}
	equal(t, "that the search sees into the disk", bytes.Contains(readable, []byte("shipped")), true)
	token := must(snapshot.Open(filepath.Join(s.from.dataDir, "snapshots", s.built.BuildID)))(t).Token
	for _, private := range []string{token, shippedSecret, s.made, "kiln_secret_", "BEGIN CERTIFICATE", "PRIVATE KEY"} {
		if bytes.Contains(readable, []byte(private)) {
			t.Errorf("the registry has %q", private)
		}
	}
	for _, n := range []*testNode{s.from, s.to} {
		if kept := n.log() + string(must(os.ReadFile(filepath.Join(n.dataDir, "kiln.db")))(t)); strings.Contains(kept, s.login.Password) {
			t.Error("a node has kept the registry's password")
		}
	}
}

func (s *shipment) anotherTenantBakes(t *testing.T) {
	ctx, c := t.Context(), s.to.customer(t, "importer", api.Quota{})
	must(c.SetSecret(ctx, "MINE", api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
	request := api.PullRequest{Reference: s.reference, Name: "web", Credentials: s.login, Secrets: []api.SecretBinding{{Secret: "MINE", Env: "TOKEN"}}}
	closed := request
	closed.Egress = &api.EgressPolicy{Mode: api.EgressClosed}
	wantError(t, c.pullError(t, closed), api.CodeImageDenied, "egress policy")

	_, log, err := c.pull(t, request)
	check(t, err)
	wantText(t, log, "sealed for another tenant")
	if made := c.create(t, api.CreateRequest{Template: "web"}).sh("cat /made"); made == s.made || len(made) != len(s.made) {
		t.Errorf("the start command made %q, and for the owner %q", made, s.made)
	}

	push := func(host string, policy *api.EgressPolicy) (*api.Pushed, error) {
		return c.PushTemplate(ctx, "web", api.PushRequest{Reference: host + "/mine", Egress: policy, DiskOnly: true}, nil)
	}
	wantError(t, failure(push(s.private.Host, nil)), api.CodeImageDenied, "a loopback address")
	wantError(t, failure(push(s.public.Host, closed.Egress)), api.CodeImageDenied, "does not allow")
	equal(t, "the digest of a second push", must(push(s.public.Host, nil))(t).Reference, must(push(s.public.Host, nil))(t).Reference)
	wantText(t, c.cli(t, "egress", "log", "--json"), "template:web", `"allowed":true`, "does not allow")
}

func (s *shipment) alteredArtifactsAreRefused(t *testing.T) {
	original := s.download(t)
	pull := func(field string, value any) error {
		altered, recipe := *original, map[string]any{}
		check(t, json.Unmarshal(original.Config, &recipe))
		recipe[field] = value
		altered.Config = must(json.Marshal(recipe))(t)
		check(t, altered.Push(t.Context(), s.public.Host+"/altered", rootfs.Options{}))
		return s.to.pullError(t, api.PullRequest{Reference: altered.Reference, Name: "altered", Secrets: boundToken})
	}
	wantError(t, pull("start", "something else"), api.CodeImageInvalid, "altered")
	wantError(t, pull("size", api.Size{CPUs: 999}), api.CodeImageInvalid, "CPUs")
	wantError(t, pull("disk_bytes", 1<<50), api.CodeTooLarge, "images.max_size")
	wantError(t, pull("disk_bytes", 1<<20), api.CodeImageInvalid, "longer")

	image := img.New(img.Layer{img.File("a", "")}).Push(t, s.public, "image:v1")
	wantError(t, s.to.pullError(t, api.PullRequest{Reference: image, Name: "altered"}), api.CodeImageInvalid, "template build --image")
	wantError(t, s.to.pullError(t, api.PullRequest{Reference: s.public.Host + "/absent", Name: "altered"}), api.CodeImageNotFound)
	wantError(t, s.to.pullError(t, api.PullRequest{Reference: "oci:/etc", Name: "altered"}), api.CodeImageInvalid, "registry")
	equal(t, "the builds left", len(must(s.to.ListBuilds(t.Context(), "altered"))(t)), 0)
	s.to.wantNoStrays(t)
}

func (s *shipment) anotherPlatformBakes(t *testing.T) {
	ctx := t.Context()
	move := func(ref string) (*api.Template, string, error) {
		pushed := must(s.from.PushTemplate(ctx, ref, api.PushRequest{Reference: s.public.Host + "/moved"}, nil))(t)
		return s.to.pull(t, api.PullRequest{Reference: pushed.Reference, Name: "moved", Secrets: boundToken})
	}
	b := s.from.create(t, api.CreateRequest{Template: "web:v1", Env: map[string]string{"OWN": "variable"}, Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressClosed}}})
	b.startKeeper("kept")
	must(s.from.BuildTemplate(ctx, api.BuildRequest{Name: "web:frozen", Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: b.checkpoint(api.CheckpointRequest{}).ID}}, nil, nil))(t)
	_, _, err := move("web:frozen")
	check(t, err)
	thawed := s.to.create(t, api.CreateRequest{Template: "moved"})
	thawed.expect(askKeeper+"; echo $OWN", "kept\nvariable")
	equal(t, "the checkpoint's policy", fmt.Sprint(thawed.Egress), fmt.Sprint(b.Egress))

	// A build with no tag is not baked again when its node starts.
	check(t, s.from.UntagTemplate(ctx, "web", "v1"))
	s.from.wantNothingLeft(t)
	s.from.stop(syscall.SIGTERM)
	s.from.rewriteHistory(t, s.built.Platform.CPU, "GenuineOther/6/85")
	s.from.start(t)

	_, _, err = move("web:frozen")
	wantError(t, err, api.CodePlatformMismatch, "checkpoint", "GenuineOther/6/85")
	pulled, log, err := move(s.built.BuildID)
	check(t, err)
	wantText(t, log, "Baking a snapshot here", "GenuineOther/6/85")
	equal(t, "the platform", pulled.Platform, s.built.Platform)
	s.to.create(t, api.CreateRequest{Template: "moved"}).expect("cat /version; grep -c "+s.made+" /made; true", "shipped0")
}
