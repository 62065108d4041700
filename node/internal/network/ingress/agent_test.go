package ingress

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
)

var toAgent = []string{"E2b-Sandbox-Id: " + id, "E2b-Sandbox-Port: 49983"}

func TestOnlyEnvdsRoutesOfTheAgentAreServed(t *testing.T) {
	r := newRig(t, dump)
	for path, want := range map[string]int{
		"/health": 200, "/files?path=a": 200, "/process.Process/Start": 200, "/filesystem.Filesystem/Stat": 200,
		"/kiln.guest.v1.Control/Wake": 404, "/kiln.guest.v1.Exec/Start": 404, "/kiln/v1/dial": 404, "/kiln/v1/build": 404,
		"/process.Process/../kiln.guest.v1.Control/Quiesce": 404, "/process.Process/%2e%2e": 404, "/files/": 404,
	} {
		got := r.get(t, path, append(toAgent, "X-Access-Token: "+token, "X-Access-Token: other", "Connection: upgrade", "Upgrade: kiln-tcp")...)
		if got.status != want || want == 200 && (strings.Contains(got.text, "X-Access-Token") || strings.Contains(got.text, "Upgrade")) {
			t.Errorf("%s gave %d, want %d:\n%s", path, got.status, want, got.text)
		}
	}
}

func TestTheAgentTakesItsTokenInOnePlace(t *testing.T) {
	r := newRig(t, dump)
	for _, header := range []string{withToken, cookie, "E2B-Traffic-Access-Token: " + token, "X-Access-Token: wrong"} {
		got := r.get(t, "/health?kiln_token="+token, append(toAgent, header)...)
		if got.status != http.StatusBadGateway || !strings.Contains(got.text, "was not found") {
			t.Errorf("%s gave %d %s", header, got.status, got.text)
		}
	}
	if r.opened.Load() != 0 {
		t.Error("a refused request reached the sandbox")
	}
}

func TestSignedLinks(t *testing.T) {
	r := newRig(t, dump)
	padded := strings.Repeat("0", 1000) + "99999999999" // which a search would hash for each sandbox
	link := func(route, signed, query string) string {
		sum := sha256.Sum256([]byte(strings.Replace(signed, "TOKEN", token, 1)))
		return route + "?" + query + "&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	for _, c := range []struct {
		want          int
		signed, query string
	}{
		{200, "a b:read:me:TOKEN", "path=a+b&username=me"},
		{200, "a:read::TOKEN:99999999999", "path=a&signature_expiration=99999999999"},
		{401, "a:read::TOKEN:1", "path=a&signature_expiration=1"},
		{401, "a:read::TOKEN:1", "path=a"},
		{401, "a:read::TOKEN:" + padded, "path=a&signature_expiration=" + padded},
		{401, "a:read::TOKEN", "path=b"},
		{401, "a:read::TOKEN", "path=a&username=root"},
		{401, "a:write::TOKEN", "path=a"},
		{401, "a:read::other", "path=a"},
		{401, "a:read:b:read::TOKEN", "path=a&username=b:read:"},
	} {
		if got := r.get(t, link("/files", c.signed, c.query)); got.status != c.want {
			t.Errorf("a signature of %q, with %s, gave %d %s", c.signed, c.query, got.status, got.text)
		}
	}
	if got := r.get(t, link("/envs", "a:read::TOKEN", "path=a"), toAgent...); got.status == http.StatusOK {
		t.Error("a signature opens another route")
	}
}

func TestAnAnswerThatBreaksOffResetsTheClient(t *testing.T) {
	begun := make(chan struct{})
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-begun
		panic(http.ErrAbortHandler)
	})
	response, err := r.Client().Do(r.request(t, "/", byHeader...))
	close(begun)
	must(t, err)
	defer response.Body.Close()
	if _, err := io.ReadAll(response.Body); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the client's read ended with %v", err)
	}
}

func TestAnSDKIsToldWhyItsSandboxFailed(t *testing.T) {
	w := httptest.NewRecorder()
	target{sdk: true}.refuse(w, api.Errorf(api.CodeSandboxFailed, "the host ran out of memory"))
	if want := `"message":"The sandbox was not found: the host ran out of memory"`; w.Code != http.StatusBadGateway || !strings.Contains(w.Body.String(), want) {
		t.Errorf("got %d %s", w.Code, w.Body)
	}
}
