package console

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
)

func get(target, accept string) *httptest.ResponseRecorder {
	request, answer := httptest.NewRequest(http.MethodGet, target, nil), httptest.NewRecorder()
	request.Header.Set("Accept", accept)
	Beside(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })).ServeHTTP(answer, request)
	return answer
}

func TestOnlyTheConsolesOwnFilesNeedNoKey(t *testing.T) {
	for target, want := range map[string]int{
		"/console/": 200, "/console/assets/app.js": 200, "/console": 302, "/": 302,
		"/console/assets": 404, "/console/assets/": 404, "/console/../v1/node": 404, "/console/console.go": 404, "/v1/node": 401, "/consoles": 401,
	} {
		if got := get(target, "text/html").Code; got != want {
			t.Errorf("%s: %d, want %d", target, got, want)
		}
	}
	if got := get("/", "*/*").Code; got != http.StatusUnauthorized {
		t.Errorf("a program that asks for / gets %d", got)
	}
}

func TestEachPageHasItsOwnNonce(t *testing.T) {
	first, second := get(path, ""), get(path, "")
	nonce := regexp.MustCompile(`nonce="(\w{20,})"`).FindStringSubmatch(first.Body.String())[1]
	if !strings.Contains(first.Header().Get("Content-Security-Policy"), "script-src 'nonce-"+nonce+"';") || strings.Contains(second.Body.String(), nonce) {
		t.Errorf("the nonce is %s, and the policy %s", nonce, first.Header().Get("Content-Security-Policy"))
	}
}

func TestNothingComesFromOutsideOrBecomesMarkup(t *testing.T) {
	forbidden := regexp.MustCompile(`https?://\S*|innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(`)
	names, _ := fs.Glob(assets, "assets/*")
	for _, name := range names {
		content, _ := assets.ReadFile(name)
		if found := forbidden.FindString(strings.ReplaceAll(page+string(content), "http://www.w3.org/2000/svg", "")); found != "" {
			t.Errorf("%s has %s", name, found)
		}
	}
}
