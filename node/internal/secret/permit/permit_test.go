package permit

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"path"
	"strings"
	"testing"
)

// request reads a line and headers as a server does. It returns nil for what that would refuse.
func request(text string) *http.Request {
	line, headers, _ := strings.Cut(text, "\n")
	r, _ := http.ReadRequest(bufio.NewReader(strings.NewReader(fmt.Sprintf("%s HTTP/1.1\nHost: git.test\n%s\n\n", line, headers))))
	return r
}

func TestRules(t *testing.T) {
	allow := []string{"GET /me/app.git/info/refs", "post git.test/me/app.git/git-upload-pack", "GET, PUT /repos/me/app/**", "GET /users/*/keys", "GET /p/me%2Fapp", "* other.test/**"}
	deny := []string{"* /**/hooks/**"}
	for text, saying := range map[string]string{
		"GET /me/app.git/info/refs?service=git-upload-pack": "",
		"POST /me/app.git/git-upload-pack":                  "",
		"HEAD /repos/me/app":                                "",
		"PUT /repos/me/app/contents/a%20b/c%2Fd/":           "",
		"GET https://git.test/users/me/keys":                "",
		"GET /p/me%2fapp":                                   "",

		"POST /me/app.git/git-receive-pack":             `none of the rules ["GET /me/app.git/info/refs"`,
		"DELETE /repos/me/app":                          "none of",
		"GET /repos/me/app-private":                     "none of",
		"GET /repos/me%2Fapp":                           "none of",
		"GET /users/a/b/keys":                           "none of",
		"GET /users/a%2Fb/keys":                         "none of",
		"GET /users//keys":                              "none of",
		"GET /repos/me/app/socket\nUpgrade: websocket":  "WEBSOCKET",
		"PUT /repos/me/app/x\nUpgrade: websocket":       "no GET",
		"GET /repos/me/app/hooks":                       `denied by the rule "* /**/hooks/**"`,
		"GET /repos/me/app//HOOKS;a/1":                  "denied",
		"GET /repos/me/app/x%2F%2568ooks":               "denied",
		"GET /repos/me/app/../other":                    "dots",
		"GET /repos/me/app/%252e%252e/other":            "dots",
		"GET /repos/me/app/..;/other":                   "dots",
		`GET /repos/me/app/..\other`:                    "dots",
		"GET /users/me#/keys":                           "#",
		"GET /repos/me/app\nX-HTTP-Method-Override: a":  "header",
		"GET /repos/me/app\nX_Original_URL: /":          "header",
		"GET /repos/me/app?a=1;%5Fmethod=DELETE":        "query",
		"GET /repos/me/app/" + strings.Repeat("a", 9e3): "longer",
	} {
		if err := Check(allow, deny, "git.test", request(text)); (err == nil) != (saying == "") || err != nil && !strings.Contains(err.Error(), saying) {
			t.Errorf("%.80q: got %v, want %q", text, err, saying)
		}
	}
	if Check(nil, []string{"GET /a"}, "git.test", request("GET /a\nUpgrade: websocket")) == nil || Check(nil, []string{"GET /a"}, "git.test", request("GET /b")) != nil {
		t.Error("a rule that denies must hold for a WebSocket too, and for nothing else")
	}
}

func TestBadRules(t *testing.T) {
	for _, text := range []string{"", "/a", "GET", "GET a", "GET https://a.test/", "GET a.test:443/", "GET /a?b=c", "GET /a/../b", "GET /%zz", "GET /" + strings.Repeat("a", maxRule)} {
		if _, err := Parse(text); err == nil {
			t.Errorf("%.80q was taken for a rule", text)
		}
	}
}

func TestNoServerReadsAPermittedPathAsAForbiddenOne(t *testing.T) {
	pieces := []string{"/", "/", "/", ".", "..", "%2e", "%252e", "%2f", "%252f", `\`, "%5c", ";", "a", "admin", "ADMIN", "%61dmin", "%20", "ok"}
	decode := func(p string) string {
		if decoded, err := url.PathUnescape(p); err == nil {
			return decoded
		}
		return p
	}
	habits := []func(string) string{decode, decode, strings.NewReplacer(`\`, "/").Replace, strings.ToLower, func(p string) string {
		segments := strings.Split(p, "/")
		for i := range segments {
			segments[i], _, _ = strings.Cut(segments[i], ";")
		}
		return strings.Join(segments, "/")
	}}
	random, permitted := rand.New(rand.NewPCG(1, 2)), 0
	for range 20_000 {
		written := "/ok/"
		for range random.IntN(6) {
			written += pieces[random.IntN(len(pieces))]
		}
		if r := request("GET " + written); r == nil || Check([]string{"GET /ok/**"}, []string{"GET /ok/admin/**"}, "git.test", r) != nil {
			continue
		}
		permitted++
		for some := range 1 << len(habits) {
			read := written
			for i, habit := range habits {
				if some>>i&1 == 1 {
					read = habit(read)
				}
			}
			if read = path.Clean(read) + "/"; !strings.HasPrefix(read, "/ok/") || strings.HasPrefix(read, "/ok/admin/") {
				t.Fatalf("%s is permitted, and can be read as %s", written, read)
			}
		}
	}
	if permitted < 5000 {
		t.Errorf("only %d paths were permitted", permitted)
	}
}
