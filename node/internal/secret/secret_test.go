package secret

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	tenant, host = "acme", "example.com" // httptest's certificate is for that name
	value, newer = "made-up-value-one", "made-up-value-two"
)

var bound = []api.SecretBinding{{Secret: "TOKEN", Env: "TOKEN"}}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func failure[T any](_ T, err error) error { return err }

func wantCode(t testing.TB, what any, err error, code api.Code) {
	t.Helper()
	if api.CodeOf(err) != code {
		t.Errorf("%+v: got %v, want the code %q", what, err, code)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

// flakyStore can be taken down.
type flakyStore struct {
	store.Store
	down atomic.Bool
}

func (s *flakyStore) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	if s.down.Load() {
		return nil, "", store.ErrUnavailable
	}
	return s.Store.Get(ctx, key)
}

func newStore(t testing.TB) *flakyStore {
	return &flakyStore{Store: must(store.Open("file://"+t.TempDir(), store.S3Options{}))(t)}
}

// newService fills in what config lacks with parts of a new node's.
func newService(t testing.TB, config Config) *Service {
	t.Helper()
	if config.DB == nil {
		config.DB = must(state.Open(filepath.Join(t.TempDir(), "db")))(t)
		t.Cleanup(func() { _ = config.DB.Close() })
	}
	if config.Store == nil {
		config.Store = newStore(t)
	}
	if config.KeyFile == "" {
		config.KeyFile, config.MakeKey = filepath.Join(t.TempDir(), "key"), true
	}
	config.Log, config.Refresh = slog.New(slog.DiscardHandler), cmp.Or(config.Refresh, 10*time.Millisecond)
	s := must(Open(config))(t)
	t.Cleanup(s.Close)
	return s
}

func (s *Service) set(t testing.TB, value string) {
	t.Helper()
	must(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: value, Hosts: []string{host}}))(t)
}

// gives returns what a request would get for a secret, or else why it gets nothing.
func (s *Service) gives(t testing.TB, name string) string {
	e := s.lookup(tenant, name)
	if e == nil {
		return "unknown"
	}
	l := s.resolve(t.Context(), tenant, e)
	if l.err != nil {
		return l.err.Error()
	}
	return l.values[0]
}

func (s *Service) await(t testing.TB, name, want string) {
	t.Helper()
	eventually(t, name+" gives "+want, func() bool { return strings.Contains(s.gives(t, name), want) })
}

func TestBadRequests(t *testing.T) {
	s := newService(t, Config{})
	for _, r := range []api.SecretRequest{
		{}, {Value: "short"}, {Value: value + "\r\nX-More: 1"}, {Value: strings.Repeat("v", maxValue+1)},
		{Value: value, Vault: &api.VaultRef{Path: "a"}}, {Vault: &api.VaultRef{Path: "a"}},
		{Value: value, Hosts: []string{"*"}}, {Value: value, Hosts: []string{"*.com"}}, {Value: value, Hosts: []string{"https://a.test"}},
		{Value: value, Hosts: []string{"a.test:443"}}, {Value: value, Hosts: []string{"192.0.2.1"}}, {Value: value, Hosts: []string{""}},
		{Value: value, Headers: []string{"host"}}, {Value: value, Headers: []string{"Authorization: " + value}},
	} {
		err := failure(s.Set(t.Context(), tenant, "TOKEN", r))
		if wantCode(t, r, err, api.CodeInvalidRequest); strings.Contains(fmt.Sprint(err), value) {
			t.Errorf("the error shows the value: %v", err)
		}
	}
	wantCode(t, "a name", failure(s.Set(t.Context(), tenant, "../x", api.SecretRequest{Value: value})), api.CodeInvalidRequest)
	wantCode(t, "a deletion", s.Delete(t.Context(), tenant, "TOKEN"), api.CodeSecretNotFound)
}

func TestBindings(t *testing.T) {
	s := newService(t, Config{})
	must(s.Set(t.Context(), tenant, "my-key", api.SecretRequest{Value: "\ufeff" + value + "\r\n", Hosts: []string{"*.A.test.", "b.test"}}))(t)
	must(s.Set(t.Context(), tenant, "my-key", api.SecretRequest{Value: newer + "\n"}))(t)
	must(s.Set(t.Context(), tenant, "hostless", api.SecretRequest{Value: value}))(t)
	inherited := []api.SecretBinding{{Secret: "revoked", Env: "OLD"}, {Secret: "other", Env: "my_key"}}
	bindings := must(s.Bind(t.Context(), tenant, inherited, []api.SecretBinding{{Secret: "my-key"}}))(t)
	if got := fmt.Sprint(bindings, " ", s.gives(t, "my-key")); got != "[{revoked OLD} {my-key my_key}] "+newer {
		t.Error(got)
	}
	// Paused sandboxes hold this very text.
	if got := WithPlaceholders(nil, bindings)["my_key"]; got != "kiln_secret_9822ab31d5c6788a4502cbd05261" {
		t.Errorf("the placeholder is %s", got)
	}
	for name, want := range map[string]bool{"x.a.test": true, "x.y.a.test": true, "b.test": true, "a.test": false, "xa.test": false, "x.b.test": false} {
		if s.Interceptor(Guest{Tenant: tenant, Bindings: bindings}).Wants(name, 443) != want || s.Interceptor(Guest{Tenant: "other", Bindings: bindings}).Wants(name, 443) || s.Interceptor(Guest{Tenant: tenant}).Wants(name, 443) {
			t.Errorf("%s is wanted wrongly", name)
		}
	}
	wantCode(t, "another tenant", failure(s.Bind(t.Context(), "other", nil, bindings[1:])), api.CodeSecretNotFound)
	for _, asked := range [][]api.SecretBinding{{{Secret: "hostless"}}, {{Secret: "my-key", Env: "A=B"}}, {{Secret: "my-key", Env: "A"}, {Secret: "b", Env: "A"}}} {
		wantCode(t, asked, failure(s.Bind(t.Context(), tenant, nil, asked)), api.CodeInvalidRequest)
	}
}

func TestNodesShareSecretsAndOneCA(t *testing.T) {
	config := Config{Store: newStore(t), KeyFile: storetest.AgeIdentity(t)}
	nodes, roots := []*Service{newService(t, config), newService(t, config)}, make([]string, 2)
	var racing sync.WaitGroup
	for i, s := range nodes {
		racing.Go(func() {
			roots[i], _ = s.Prepare(t.Context(), tenant, bound)
			for j := range 4 {
				_, _ = s.Set(t.Context(), tenant, fmt.Sprint(i, "_", j), api.SecretRequest{Value: value})
			}
		})
	}
	racing.Wait()
	a, b := nodes[0], nodes[1]
	if roots[0] == "" || roots[0] != roots[1] || roots[0] == must(a.Prepare(t.Context(), "other", nil))(t) {
		t.Error("a tenant must have one CA, of its own")
	}
	if list := must(a.List(t.Context(), tenant))(t); len(list) != 8 {
		t.Errorf("%d of 8 secrets are left", len(list))
	}
	for _, v := range []string{value, newer} {
		a.set(t, v)
		b.await(t, "TOKEN", v)
	}

	stranger := newService(t, Config{Store: config.Store})
	if must(stranger.Prepare(t.Context(), tenant, bound))(t) != roots[0] {
		t.Error("a node with another key file has another CA")
	}
	stranger.await(t, "TOKEN", "secrets.key_file")

	check(t, a.Delete(t.Context(), tenant, "TOKEN"))
	b.await(t, "TOKEN", "unknown")

	check(t, a.Purge(t.Context(), tenant))
	if left := must(config.Store.List(t.Context(), "tenants/"+tenant+"/"))(t); len(left) > 0 || len(must(a.config.DB.SealedCopies())(t)) != 1 {
		t.Errorf("a purge left something, or took another tenant's: %v", left)
	}
	if must(a.Prepare(t.Context(), tenant, nil))(t) == roots[0] {
		t.Error("a new tenant of the same name got the old CA")
	}
}

func TestARestartNeedsNoStore(t *testing.T) {
	objects := newStore(t)
	s := newService(t, Config{Store: objects})
	s.set(t, value)
	root := must(s.Prepare(t.Context(), tenant, nil))(t)
	s.Close()
	objects.down.Store(true)
	s = newService(t, s.config)
	must(s.Bind(t.Context(), tenant, nil, bound))(t)
	must(s.issue(t.Context(), tenant, host))(t)
	if must(s.Prepare(t.Context(), tenant, bound))(t) != root || s.gives(t, "TOKEN") != value {
		t.Error("the node's copy was not used")
	}
}

func TestAKeyThatIsAddedLaterTakesOver(t *testing.T) {
	s := newService(t, Config{})
	s.set(t, value)
	root := must(s.Prepare(t.Context(), tenant, nil))(t)
	s.Close()
	config := s.config
	config.Keys = must(keyring.New(map[string]keyring.Config{tenant: {AgeIdentity: storetest.AgeIdentity(t)}}))(t)
	newService(t, config)
	other := newService(t, Config{Store: config.Store, Keys: config.Keys})
	eventually(t, "a node with the tenant's key alone has the CA", func() bool {
		got, _ := other.Prepare(t.Context(), tenant, bound)
		return got == root
	})
	other.await(t, "TOKEN", value)
}

func TestTheStoreCannotReadOrRedirectAValue(t *testing.T) {
	s := newService(t, Config{})
	s.set(t, value)
	content, _, err := s.config.Store.Get(t.Context(), valuesObject(tenant))
	if check(t, err); bytes.Contains(content, []byte(value)) || bytes.Contains(s.lookup(tenant, "TOKEN").box.Sealed, []byte(value)) {
		t.Error("the value is stored in the clear")
	}
	s.await(t, "TOKEN", value)
	check(t, s.config.Store.Put(t.Context(), valuesObject(tenant), bytes.ReplaceAll(content, []byte(host), []byte("else.test"))))
	s.await(t, "TOKEN", "cannot be read")
	wantCode(t, "a rotation", failure(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: newer})), api.CodeSecretUnavailable)

	check(t, s.config.Store.Put(t.Context(), valuesObject("other"), content))
	check(t, s.sync(t.Context(), "other"))
	if s.resolve(t.Context(), "other", s.lookup("other", "TOKEN")).err == nil {
		t.Error("a value opened for another tenant")
	}
}

func TestTheOperatorsSources(t *testing.T) {
	dir := t.TempDir()
	file, hosts := filepath.Join(dir, "token"), []string{host}
	t.Setenv("CREDENTIALS_DIRECTORY", dir)
	s := newService(t, Config{Definitions: []Definition{
		{Tenant: tenant, Name: "file", Hosts: hosts, File: file},
		{Tenant: tenant, Name: "credential", Hosts: hosts, Credential: "token"},
		{Tenant: tenant, Name: "command", Hosts: hosts, Command: []string{"/bin/sh", "-c", `test "$KILN_TENANT" = acme && cat "$0"`, file}},
	}})
	for _, v := range []string{value, newer} {
		check(t, os.WriteFile(file, []byte("\ufeff"+v+"\r\n"), 0o600))
		for name := range s.defined[tenant] {
			eventually(t, name+" is "+v, func() bool { return s.gives(t, name) == v })
		}
	}
	check(t, os.Remove(file))
	for name := range s.defined[tenant] {
		if s.await(t, name, "cannot be read"); strings.Contains(s.gives(t, name)+fmt.Sprint(must(s.Get(t.Context(), tenant, name))(t)), dir) {
			t.Errorf("%s tells the tenant of the operator's files", name)
		}
		wantCode(t, name, failure(s.Set(t.Context(), tenant, name, api.SecretRequest{Value: value, Hosts: []string{"mine.test"}})), api.CodeForbidden)
		wantCode(t, name, s.Delete(t.Context(), tenant, name), api.CodeForbidden)
		wantCode(t, name, failure(s.Get(t.Context(), "other", name)), api.CodeSecretNotFound)
	}
	for _, d := range []Definition{
		{Hosts: hosts}, {File: file}, {Hosts: hosts, File: file, Credential: "token"},
		{Hosts: hosts, Credential: "../token"}, {Hosts: hosts, Vault: api.VaultRef{Path: "a"}},
	} {
		if d.Name = "x"; s.define(d) == nil {
			t.Errorf("%+v was accepted", d)
		}
	}
}

func TestATenantStaysInItsFolderOfVault(t *testing.T) {
	var asked atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(r.RequestURI)
		fmt.Fprintf(w, `{"data": {"value": %q}}`, value)
	}))
	defer server.Close()
	t.Setenv("VAULT_TOKEN", "made-up")
	s := newService(t, Config{Vault: must(NewVault(keyring.VaultConfig{Address: server.URL}, "", 1))(t)})
	for _, path := range []string{"", "/a", "../other/a", "a/../../other/a", "%2e%2e/other/a", "a?b", "a#b", `..\b`, "a//b", "http://else.test/a"} {
		wantCode(t, path, failure(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Vault: &api.VaultRef{Path: path}})), api.CodeInvalidRequest)
	}
	if asked.Load() != nil {
		t.Errorf("Vault was asked for %s", asked.Load())
	}
	must(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Vault: &api.VaultRef{Path: "a/b"}}))(t)
	if asked.Load() != "/v1/secret/kiln/acme/a/b" {
		t.Errorf("Vault was asked for %s", asked.Load())
	}
}

func TestARealVault(t *testing.T) {
	server := storetest.Vault(t)
	put := func(path, value string) {
		storetest.VaultWrite(t, server, "secret/data/"+path, fmt.Sprintf(`{"data": {"key": %q}}`, value), nil)
	}
	put("kiln/acme/ci", value)
	put("kiln/other/theirs", value)
	put("platform", newer)
	s := newService(t, Config{
		Vault:       must(NewVault(keyring.VaultConfig{Address: server.Address, TokenFile: server.TokenFile}, "", 0))(t),
		Keys:        must(keyring.New(map[string]keyring.Config{tenant: {Vault: server, Home: storetest.Home(must(store.Open("file://"+t.TempDir(), store.S3Options{}))(t))}}))(t),
		Definitions: []Definition{{Tenant: tenant, Name: "given", Hosts: []string{host}, Vault: api.VaultRef{Path: "platform", Field: "key"}}},
	})
	for _, ref := range []api.VaultRef{{Path: "ci"}, {Path: "theirs", Field: "key"}, {Path: "platform", Field: "key"}} {
		wantCode(t, ref, failure(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Vault: &ref})), api.CodeSecretUnavailable)
	}
	must(s.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Vault: &api.VaultRef{Path: "ci", Field: "key"}}))(t)
	s.await(t, "TOKEN", value)
	s.await(t, "given", newer)
	put("kiln/acme/ci", newer)
	s.await(t, "TOKEN", newer)
	storetest.VaultWrite(t, server, "secret/delete/kiln/acme/ci", `{"versions": [2]}`, nil)
	s.await(t, "TOKEN", "there is nothing at secret/kiln/acme/ci")
}
