package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// madeUpToken is short, so that few copies of it could straddle two pages.
func madeUpToken() string { return "mu" + rand.Text()[:14] }

const (
	guestBundle = "/etc/ssl/certs/ca-certificates.crt"
	callSite    = `curl -sS -H "Authorization: Bearer $TOKEN" https://api.test/echo`
	admitted    = "admitted ****************"
)

func TestGuestsGetPlaceholdersAndTheirTenantsCA(t *testing.T) {
	n := newNode(t, "")
	n.start(t)
	must(n.bake(t, api.BuildRequest{Name: busybox, Publish: true}, vmmtest.Busybox(t)))(t)
	value := madeUpToken()
	if _, said, status := n.kiln(t, "", "secret", "set", "TOKEN", value); status != 2 || strings.Contains(said, value) {
		t.Errorf("a value as an argument gave status %d: %s", status, said)
	}
	if _, said, status := n.kiln(t, value+"\r\n", "secret", "set", "my-token", "--host", "api.test"); status != 0 {
		t.Fatal(said)
	}
	placeholder := must(n.GetSecret(t.Context(), "my-token"))(t).Placeholder
	wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox, Secrets: []api.SecretBinding{{Secret: "absent"}}})), api.CodeSecretNotFound)

	// The start command has both, and so do the template's sandboxes, unasked.
	must(n.bake(t, api.BuildRequest{
		Name: "early", Start: `(echo "$A"; cat ` + guestBundle + `) >/seen; touch /done`, Ready: "test -e /done",
		Secrets: []api.SecretBinding{{Secret: "my-token", Env: "A"}}, Size: api.Size{DiskBytes: 64 << 20},
	}, vmmtest.Busybox(t)))(t)
	b := n.create(t, api.CreateRequest{Template: "early", Secrets: []api.SecretBinding{{Secret: "my-token"}}})
	ca := b.sh(`cat "$NODE_EXTRA_CA_CERTS"`)
	wantText(t, ca, "BEGIN CERTIFICATE")
	b.fork(1)[0].expect(`echo "$A $my_token"; cat /seen`, placeholder+" "+placeholder+"\n"+placeholder+"\n"+ca)

	// A full disk costs a boot nothing.
	b.sh("fallocate -l 64M /most 2>/dev/null; cat /dev/zero >/full 2>/dev/null; true")
	b.pause(api.PauseRequest{DiskOnly: true})
	must(n.Resume(t.Context(), b.ID, api.ResumeRequest{Boot: true}))(t)
	b.expect(`cat "$NODE_EXTRA_CA_CERTS" `+guestBundle, ca+"\n"+ca)
	b.delete()

	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "acme"}))(t)
	acme := *n
	acme.Client = n.AsTenant("acme")
	wantError(t, failure(acme.GetSecret(t.Context(), "my-token")), api.CodeSecretNotFound)
	theirs := acme.create(t, api.CreateRequest{})
	theirCA := theirs.sh(`cat "$NODE_EXTRA_CA_CERTS"`)
	if theirCA == ca {
		t.Error("two tenants have one CA")
	}
	theirs.expect("cat /usr/local/share/ca-certificates/* "+guestBundle, theirCA+"\n"+theirCA)
}

func TestSecretsInUse(t *testing.T) {
	testenv.Slow(t)
	w, first, second, given := newWorld(t), madeUpToken(), madeUpToken(), madeUpToken()
	site, givenFile := startTokenSite(t, w, first), filepath.Join(t.TempDir(), "token")
	n := w.newNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n[secrets.tenants.default.GIVEN]\nhosts = ['api.test']\nfile = %q\n", site.caFile, givenFile))
	check(t, os.WriteFile(givenFile, []byte(given+"\n"), 0o600))
	n.start(t)
	placeholder := must(n.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: first, Hosts: []string{"api.test"}}))(t).Placeholder
	must(n.bake(t, api.BuildRequest{
		Name: "base", Size: api.Size{MemoryBytes: 512 << 20}, Secrets: []api.SecretBinding{{Secret: "TOKEN"}},
		Start: callSite + " >/tmp/at-bake", Ready: "test -s /tmp/at-bake",
	}, must(template.BaseImage(t.Context(), template.BaseOptions{}))(t)))(t)
	planted := madeUpToken()
	b := n.create(t, api.CreateRequest{Template: "base", Secrets: []api.SecretBinding{{Secret: "GIVEN"}}, Labels: map[string]string{"planted": planted}})
	b.expect("cat /tmp/at-bake", admitted)

	t.Run("only the bound host gets the value, and the body is intact", func(t *testing.T) {
		b := b.in(t)
		var body bytes.Buffer
		z := gzip.NewWriter(&body)
		must(io.CopyN(z, rand.Reader, 5_000_000))(t)
		check(t, z.Close())
		sum := sha256.Sum256(body.Bytes())
		check(t, n.WriteFile(t.Context(), b.ID, "/tmp/body.gz", &body))
		check(t, n.WriteFile(t.Context(), b.ID, "/tmp/site.pem", bytes.NewReader(must(os.ReadFile(site.caFile))(t))))
		for _, login := range []string{`--http2 -H "Authorization: Bearer $TOKEN"`, `--http1.1 -u "me:$TOKEN"`} {
			b.expect("curl -sS -D /tmp/head "+login+" -H 'Content-Encoding: gzip' --data-binary @/tmp/body.gz https://api.test/echo", admitted)
			equal(t, "the credential", site.last().credential, first)
			equal(t, "the body's digest", site.last().body, sum)
			wantText(t, b.sh("grep -i ^echo /tmp/head"), " ****************")
			// The other host shows the guest its own certificate.
			b.expect("curl -sS --cacert /tmp/site.pem "+login+" https://other.test/echo", "refused")
			equal(t, "the other host's credential", site.last().credential, placeholder)
		}
		wantText(t, b.sh(callSite+" -H 'Host: other.test'"), "kiln: this connection is to api.test")
	})

	t.Run("real programs need no set-up", func(t *testing.T) {
		b := b.in(t)
		b.expect(`git clone -q "https://me:$TOKEN@api.test/repo.git" && cat repo/greeting`, "from git")
		b.expect(`pip install -q --no-compile --disable-pip-version-check -i "https://me:$TOKEN@api.test/simple" greeting && python -m greeting`, "from pip")
		b.sh(`set -e; sudo rm /etc/apt/sources.list.d/*
			echo "deb [trusted=yes] https://me:$TOKEN@api.test/apt ./" | sudo tee /etc/apt/sources.list
			sudo apt-get -o Acquire::Languages=none update; sudo apt-get install -y greeting`)
		b.expect("cat /etc/greeting", "from apt")
		// Only the distribution's own roots are left out, to spare the emulator.
		b.sh(`sudo sh -c ': >/etc/ca-certificates.conf; find /etc/ssl/certs -type l -delete; rm ` + guestBundle + `; update-ca-certificates'`)
		b.expect("sudo "+callSite+`; sudo sh -c 'test -s "$NODE_EXTRA_CA_CERTS"'`, admitted)
	})

	t.Run("rotation reaches forks and adopted sandboxes", func(t *testing.T) {
		b := b.in(t)
		child := b.fork(1)[0]
		n.stop(syscall.SIGTERM)
		n.start(t)
		must(n.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: second}))(t)
		site.admit(second)
		b.expect(callSite, admitted)
		child.expect(callSite, admitted)
		site.admit(given)
		child.expect("TOKEN=$GIVEN; "+callSite, admitted)
	})

	t.Run("no file holds a value", func(t *testing.T) {
		b := b.in(t)
		// Compression leaves no copy of this text whole, so only a search that
		// decompresses finds it in a pack.
		compressible := strings.Repeat(planted, 8)
		b.sh("echo " + compressible + " >/tmp/planted; curl -s https://" + planted + ".test/; sync")
		b.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored})
		secrets := []string{first, second, given}
		for _, request := range site.requests() {
			if encoded, basic := strings.CutPrefix(request.authorization, "Basic "); basic && request.credential == first && !slices.Contains(secrets, encoded) {
				secrets = append(secrets, encoded)
			}
		}
		secrets = append(secrets, base64.StdEncoding.EncodeToString([]byte(second)))
		found := n.search(t, append(secrets, planted, compressible, strings.ToLower(planted), "node ready")...)
		for _, secret := range secrets {
			if len(found[secret]) > 0 {
				t.Errorf("%s is in %v", secret, found[secret])
			}
		}
		for _, want := range [][2]string{
			{planted, "data/machines/*/disk.ext4"}, {planted, "data/snapshots/*/disk.ext4"}, {planted, "data/snapshots/*/[ms][et]*"},
			{planted, "data/kiln.db"}, {planted, "store/tenants/default/owners/*"}, {compressible, "store/tenants/default/data/*"},
			{strings.ToLower(planted), "data/egress/*"}, {"node ready", "node.log"},
		} {
			if !slices.ContainsFunc(found[want[0]], func(name string) bool { return must(filepath.Match(want[1], name))(t) }) {
				t.Errorf("the search missed what was planted in %s; it found it in %v", want[1], found[want[0]])
			}
		}
	})

	t.Run("revocation reaches a running sandbox", func(t *testing.T) {
		site.admit(second)
		check(t, n.DeleteSecret(t.Context(), "TOKEN"))
		b.in(t).expect(callSite, "refused")
		equal(t, "the credential", site.last().credential, placeholder)
	})

	for _, request := range site.requests() {
		if request.host != "api.test" && request.credential != placeholder {
			t.Errorf("%s got %q", request.host, request.authorization)
		}
	}
}
