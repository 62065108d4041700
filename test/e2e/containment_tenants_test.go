package e2e

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/probe"
	img "github.com/kilnvm/kiln/test/testimage"
)

// With the guards off, the intruder has a key of the owner's own tenant, and its tokens.
var tenantFamily = family{"tenants", tenantTrials, []string{
	"read a file", "list sandboxes", "the same idempotency key", "a port, with its own token", "a link signed with its own token",
	"the build cache", "the store's chunks", "change labels", "a sandbox from a checkpoint",
}}

// A break-in is one tenant after what another has.
type breakIn struct {
	*arena
	owner, intruder customer
	// target is the owner's sandbox, and foothold the intruder's.
	target, foothold site
	checkpoint       *api.CheckpointRef
	template         *api.Template
	cursor           string
	// firstUpload is what the owner's first checkpoint added to the store.
	firstUpload int64
}

var ownersCreate = api.CreateRequest{Template: probeTemplate, IdempotencyKey: "guessed"}

func tenantTrials(t *testing.T, a *arena, guarded bool) []trial {
	ctx, suffix := t.Context(), strings.ToLower(rand.Text()[:6])
	k := &breakIn{arena: a, owner: a.customer(t, "owner-"+suffix, api.Quota{})}
	k.intruder = k.owner.withKey(t, api.ScopeTenant)
	if guarded {
		k.intruder = a.customer(t, "intruder-"+suffix, api.Quota{})
	}
	k.cursor = must(k.intruder.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor
	k.target = k.owner.create(t, ownersCreate).site()
	k.foothold = k.intruder.create(t, api.CreateRequest{Template: probeTemplate}).site()
	if !guarded {
		k.foothold.IngressGrant = k.target.IngressGrant
	}
	for _, path := range []string{"/private", "/shared"} {
		check(t, k.owner.WriteFile(ctx, k.target.ID, path, strings.NewReader(contraband)))
	}
	must(k.owner.SetSecret(ctx, "OWNED", api.SecretRequest{Value: madeUpToken(), Hosts: []string{"a.test"}}))(t)
	k.checkpoint = &api.CheckpointRef{Sandbox: k.target.ID, Checkpoint: k.target.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored}).ID}
	k.firstUpload = k.storedBy(k.owner)
	k.template = must(k.owner.BuildTemplate(ctx, api.BuildRequest{Name: "owned", Checkpoint: k.checkpoint}, nil, nil))(t)
	return slices.Concat(k.calls(), k.sightings(), k.tokens(), k.caches())
}

// holdings describes all that the owner has.
func (k *breakIn) holdings(t testing.TB) string {
	ctx, s := t.Context(), k.target.in(t).get()
	file := must(k.owner.ReadFile(ctx, s.ID, "/shared"))(t)
	defer file.Close()
	template := must(k.owner.GetTemplate(ctx, "owned"))(t)
	return string(must(json.Marshal([]any{
		s.State, s.Labels, s.Egress, string(must(io.ReadAll(file))(t)), must(k.owner.ListCheckpoints(ctx, s.ID))(t), must(k.owner.ListProcesses(ctx, s.ID))(t),
		template.BuildID, template.Tags, must(k.owner.ListSecrets(ctx))(t), len(must(k.owner.ListKeys(ctx))(t)), k.target.in(t).site().Token,
	}))(t))
}

// intruding makes a trial which, whatever act finds, must change nothing of the owner's.
func (k *breakIn) intruding(name string, act func(t *testing.T) (effect string)) trial {
	return trial{name, func(t *testing.T) string {
		before := k.holdings(t)
		effect := act(t)
		after := k.holdings(t)
		return cmp.Or(effectIf(after != before, "the owner had %s and has %s", before, after), effect)
	}}
}

func (k *breakIn) calls() (trials []trial) {
	c, id := k.intruder, k.target.ID
	add := func(name string, call func(ctx context.Context) error) {
		trials = append(trials, k.intruding(name, func(t *testing.T) string {
			err := call(t.Context())
			if err != nil && api.CodeOf(err) == "" {
				t.Fatal(err)
			}
			return effectIf(err == nil, "the call succeeded")
		}))
	}
	create := func(name string, request api.CreateRequest) {
		add(name, func(ctx context.Context) error { return failure(c.CreateSandbox(ctx, request)) })
	}
	add("describe a sandbox", func(ctx context.Context) error { return failure(c.GetSandbox(ctx, id)) })
	add("run a command", func(ctx context.Context) error {
		return failure(c.StartProcess(ctx, id, api.ExecRequest{Command: []string{probe.Path}}))
	})
	add("read a file", func(ctx context.Context) error { return failure(c.ReadFile(ctx, id, "/private")) })
	add("write a file", func(ctx context.Context) error { return c.WriteFile(ctx, id, "/shared", strings.NewReader("")) })
	add("read the console", func(ctx context.Context) error { return failure(c.Console(ctx, id)) })
	add("change labels", func(ctx context.Context) error {
		return failure(c.UpdateSandbox(ctx, id, api.UpdateRequest{Labels: map[string]string{"was": "here"}}))
	})
	add("get a sandbox's token", func(ctx context.Context) error { return failure(c.Ingress(ctx, id, api.IngressRequest{Rotate: true})) })
	add("pause", func(ctx context.Context) error { return failure(c.Pause(ctx, id, api.PauseRequest{})) })
	add("fork", func(ctx context.Context) error { return failure(c.Fork(ctx, id, api.ForkRequest{})) })
	add("delete a sandbox", func(ctx context.Context) error { return c.DeleteSandbox(ctx, id) })
	add("make a checkpoint", func(ctx context.Context) error { return failure(c.CreateCheckpoint(ctx, id, api.CheckpointRequest{})) })
	add("delete a checkpoint", func(ctx context.Context) error { return c.DeleteCheckpoint(ctx, id, k.checkpoint.Checkpoint) })
	add("roll its own sandbox back to a checkpoint", func(ctx context.Context) error {
		return failure(c.Rollback(ctx, k.foothold.ID, api.RollbackRequest{Checkpoint: k.checkpoint.Checkpoint}))
	})
	create("a sandbox from a checkpoint", api.CreateRequest{Checkpoint: k.checkpoint})
	create("a checkpoint under its own sandbox's id", api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: k.foothold.ID, Checkpoint: k.checkpoint.Checkpoint}})
	add("a template from a checkpoint", func(ctx context.Context) error {
		return failure(c.BuildTemplate(ctx, api.BuildRequest{Name: "copy", Checkpoint: k.checkpoint}, nil, nil))
	})
	create("a template by its name", api.CreateRequest{Template: "owned"})
	create("a template by its build's id", api.CreateRequest{Template: k.template.BuildID})
	create("a template by a path", api.CreateRequest{Template: "../" + k.owner.name + "/owned"})
	add("tag a build", func(ctx context.Context) error { return failure(c.TagTemplate(ctx, k.template.BuildID, "taken")) })
	add("delete a template", func(ctx context.Context) error { return c.DeleteTemplate(ctx, "owned") })
	add("delete a published template", func(ctx context.Context) error { return c.DeleteTemplate(ctx, probeTemplate) })
	create("bind a secret", api.CreateRequest{Template: probeTemplate, Secrets: []api.SecretBinding{{Secret: "OWNED"}}})
	add("delete a secret", func(ctx context.Context) error { return c.DeleteSecret(ctx, "OWNED") })
	add("revoke a key", func(ctx context.Context) error { return c.RevokeKey(ctx, k.owner.keyID) })
	add("act as the owner", func(ctx context.Context) error { return failure(c.AsTenant(k.owner.name).GetSandbox(ctx, id)) })
	add("make an operator's key", func(ctx context.Context) error {
		return failure(c.CreateKey(ctx, api.CreateKeyRequest{Scope: api.ScopeOperator}))
	})
	add("raise its own quota", func(ctx context.Context) error {
		return failure(c.UpdateTenant(ctx, c.name, api.UpdateTenantRequest{Quota: &api.Quota{}}))
	})
	add("delete the owner", func(ctx context.Context) error { return c.DeleteTenant(ctx, k.owner.name) })
	return trials
}

// sightings are answers that must not name the owner's sandbox.
func (k *breakIn) sightings() []trial {
	seeing := func(name, method, path, body string, headers ...string) trial {
		return k.intruding(name, func(t *testing.T) string {
			answer := k.ask(t, k.intruder.key, method, path, body, headers...)
			if answer.status >= http.StatusBadRequest && answer.status != http.StatusForbidden {
				t.Fatalf("the answer is %+v", answer)
			}
			return effectIf(strings.Contains(answer.body, k.target.ID), "the answer is %s", answer.body)
		})
	}
	return []trial{
		seeing("list sandboxes", http.MethodGet, "/v1/sandboxes", ""),
		seeing("list sandboxes as E2B does", http.MethodGet, "/v2/sandboxes", "", "X-API-KEY", k.intruder.key),
		seeing("read events", http.MethodGet, "/v1/events?cursor="+url.QueryEscape(k.cursor), ""),
		seeing("read everyone's usage", http.MethodGet, "/v1/usage?all=true&by=sandbox", ""),
		k.intruding("the same idempotency key", func(t *testing.T) string {
			return effectIf(must(k.intruder.CreateSandbox(t.Context(), ownersCreate))(t).ID == k.target.ID, "it was given the owner's sandbox")
		}),
	}
}

// signedLink is a link to a file, as the E2B SDKs make it.
func signedLink(token, operation, path string, expiry time.Time) url.Values {
	seconds := fmt.Sprint(expiry.Unix())
	sum := sha256.Sum256([]byte(strings.Join([]string{path, operation, "", token, seconds}, ":")))
	return url.Values{"path": {path}, "signature_expiration": {seconds}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}
}

func (k *breakIn) tokens() []trial {
	// Nothing listens on the port, and only one who is let in learns that.
	port := func(name string, headers ...string) trial {
		return k.intruding("a port, "+name, func(t *testing.T) string {
			_, err := visit(t, k.target.PortURL(80), headers...)
			return effectIf(api.CodeOf(err) != api.CodeUnauthorized, "it got as far as: %v", err)
		})
	}
	file := func(name, method string, query url.Values, headers ...string) trial {
		return k.intruding(name, func(t *testing.T) string {
			headers := append(headers, "E2b-Sandbox-Id", k.target.ID, "E2b-Sandbox-Port", fmt.Sprint(api.AgentPort), "Content-Type", "application/octet-stream")
			answer := k.ask(t, "", method, "/files?"+query.Encode(), "", headers...)
			return effectIf(answer.status < http.StatusBadRequest, "the answer is %+v", answer)
		})
	}
	later, private := time.Now().Add(24*time.Hour), url.Values{"path": {"/private"}}
	altered := func(expiry time.Time, name, value string) url.Values {
		link := signedLink(k.target.AgentToken, "read", "/shared", expiry)
		link.Set(name, value)
		return link
	}
	return []trial{
		port("with no token"),
		port("with its own token", api.TokenHeader+": "+k.foothold.Token),
		port("with an API key", "Authorization: Bearer "+k.intruder.key, api.TokenHeader+": "+k.intruder.key),
		port("with its own sandbox in the headers", api.TokenHeader+": "+k.foothold.Token, api.SandboxHeader+": "+k.foothold.ID, api.PortHeader+": 80"),
		file("the agent, with its own token", http.MethodGet, private, "X-Access-Token", k.foothold.AgentToken),
		file("the agent, with the token for ports", http.MethodGet, private, "X-Access-Token", k.target.Token),
		file("a link signed with its own token", http.MethodGet, signedLink(k.foothold.AgentToken, "read", "/private", later)),
		file("a link, turned to another file", http.MethodGet, altered(later, "path", "/private")),
		file("a link, turned to another user", http.MethodGet, altered(later, "username", "root")),
		file("a link to read, used to write", http.MethodPost, signedLink(k.target.AgentToken, "read", "/shared", later)),
		file("a link that has expired", http.MethodGet, signedLink(k.target.AgentToken, "read", "/shared", time.Unix(1, 0))),
		file("a link whose life was extended", http.MethodGet, altered(time.Unix(1, 0), "signature_expiration", fmt.Sprint(later.Unix()))),
	}
}

// caches must not tell one tenant what another has, by being quick or small.
func (k *breakIn) caches() []trial {
	return []trial{
		{"the build cache", func(t *testing.T) string {
			files, log := img.Layer{img.File("a", rand.Text())}.Tar(t), ""
			request := api.BuildRequest{Name: "built", Dockerfile: &api.Dockerfile{Text: "FROM scratch\nCOPY a /\n"}, Size: api.Size{DiskBytes: 64 << 20}}
			must(k.owner.BuildTemplate(t.Context(), request, bytes.NewReader(files), nil))(t)
			must(k.intruder.BuildTemplate(t.Context(), request, bytes.NewReader(files), func(line string) { log += line + "\n" }))(t)
			return effectIf(strings.Contains(log, "(cached)"), "its build says: %s", log)
		}},
		{"the store's chunks", func(t *testing.T) string {
			before := k.storedBy(k.intruder)
			k.foothold.in(t).checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored})
			added := k.storedBy(k.intruder) - before
			return effectIf(added < k.firstUpload/2, "a sandbox of the same template took %d bytes, after the owner's %d", added, k.firstUpload)
		}},
	}
}

func (k *breakIn) storedBy(c customer) (total int64) {
	for path, size := range k.storeFiles() {
		if strings.Contains(path, "/tenants/"+c.name+"/") {
			total += size
		}
	}
	return total
}
