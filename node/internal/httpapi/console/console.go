// Package console serves the web console. Its files are the same for everyone and hold no
// data: the page asks for an API key or gets one by a sign-on, and calls /v1 with it like any other client.
package console

import (
	"crypto/rand"
	"embed"
	"io"
	"io/fs"
	"net/http"
	"strings"
)

const path = "/console/"

//go:embed index.html
var page string

//go:embed assets
var assets embed.FS

// policy trusts a nonce and not 'self', since a signed link serves a guest's file from this
// address. With no Trusted Types policy allowed, no string can become markup.
const policy = "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Beside serves the console, and passes all other requests to next.
func Beside(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, below := strings.CutPrefix(r.URL.Path, path)
		switch {
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			next.ServeHTTP(w, r)
		case below:
			serve(w, r, name)
		case r.URL.Path+"/" == path, r.URL.Path == "/" && strings.Contains(r.Header.Get("Accept"), "text/html"):
			http.Redirect(w, r, path, http.StatusFound)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func serve(w http.ResponseWriter, r *http.Request, name string) {
	nonce := strings.NewReplacer("{nonce}", rand.Text())
	for header, value := range map[string]string{
		"Content-Security-Policy": nonce.Replace(policy), "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store",
		"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin", "Referrer-Policy": "no-referrer",
	} {
		w.Header().Set(header, value)
	}
	if name == "" {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_, _ = io.WriteString(w, nonce.Replace(page))
	} else if info, err := fs.Stat(assets, name); err != nil || info.IsDir() {
		http.NotFound(w, r)
	} else {
		http.ServeFileFS(w, r, assets, name)
	}
}
