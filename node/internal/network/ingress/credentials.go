package ingress

import (
	"crypto/subtle"
	"encoding/base64"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
)

// NewToken returns a token for a sandbox's private ports.
func NewToken() string { return credential.PortToken.New() }

// A Proof is what a request shows to be let in.
type Proof struct {
	Tokens    []string
	Signature Signature
}

// Shows reports whether token is among those of the proof.
func (p Proof) Shows(token string) bool {
	return slices.ContainsFunc(p.Tokens, func(shown string) bool {
		return shown != "" && subtle.ConstantTimeCompare([]byte(shown), []byte(token)) == 1
	})
}

// tokenCookie holds the token in a browser that has opened a link with one.
const tokenCookie = api.TokenParameter

// tokens lists what a request shows as a token.
func tokens(r *http.Request, t target) []string {
	shown := []string{r.Header.Get(api.TokenHeader), r.Header.Get(e2bTokenHeader), queryToken(r.URL.RawQuery)}
	if t.ownOrigin && !fromAnotherPage(r) {
		// Another sandbox's script can add a cookie of this name, so all are tried.
		for _, cookie := range r.CookiesNamed(tokenCookie) {
			shown = append(shown, cookie.Value)
		}
	}
	return shown
}

// fromAnotherPage reports whether a page of another origin made a request, other
// than by a link. All sandboxes are one site, so SameSite does not keep a browser
// from lending one's cookie to another's page.
func fromAnotherPage(r *http.Request) bool {
	if origin := r.Header.Get("Origin"); origin != "" {
		_, host, _ := strings.Cut(origin, "://")
		return !strings.EqualFold(host, r.Host)
	}
	site := r.Header.Get("Sec-Fetch-Site")
	return (site == "same-site" || site == "cross-site") && !isNavigation(r)
}

// isNavigation reports whether a browser will show the answer as a page. Without
// TLS, browsers send no Sec-Fetch headers.
func isNavigation(r *http.Request) bool {
	mode := r.Header.Get("Sec-Fetch-Mode")
	return r.Method == http.MethodGet && r.Header.Get("Upgrade") == "" &&
		(mode == "navigate" || mode == "" && strings.HasPrefix(r.Header.Get("Accept"), "text/html"))
}

func queryToken(query string) string {
	for pair := range strings.SplitSeq(query, "&") {
		if token, ok := strings.CutPrefix(pair, api.TokenParameter+"="); ok {
			return token
		}
	}
	return ""
}

// without drops from a list of pairs the one called name and those that hold a
// credential. The rest stay byte for byte.
func without(list, separator, name string) string {
	return strings.Join(slices.DeleteFunc(strings.Split(list, separator), func(pair string) bool {
		return strings.HasPrefix(strings.TrimSpace(pair), name+"=") || holdsCredential(pair)
	}), separator)
}

func cleanQuery(query string) string { return without(query, "&", api.TokenParameter) }

// cleanHeader removes what was meant for the node.
func cleanHeader(header http.Header) {
	for _, name := range []string{api.SandboxHeader, api.PortHeader, api.TokenHeader, e2bSandboxHeader, e2bPortHeader, e2bTokenHeader} {
		header.Del(name)
	}
	if cookies := strings.Join(header["Cookie"], "; "); cookies != without(cookies, ";", tokenCookie) {
		header.Del("Cookie")
		if rest := strings.TrimSpace(without(cookies, ";", tokenCookie)); rest != "" {
			header.Set("Cookie", rest)
		}
	}
	for name, values := range header {
		if header[name] = slices.DeleteFunc(values, holdsCredential); len(header[name]) == 0 {
			delete(header, name)
		}
	}
}

// holdsCredential goes by the form, which also keeps another sandbox's token, and
// another node's key, from a guest.
func holdsCredential(text string) bool {
	if scheme, encoded, ok := strings.Cut(text, " "); ok && strings.EqualFold(scheme, "Basic") {
		if decoded, _ := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded)); credential.Any.Match(decoded) {
			return true
		}
	}
	unescaped, _ := url.PathUnescape(text)
	return credential.Any.MatchString(text) || unescaped != text && credential.Any.MatchString(unescaped)
}

// keepInCookie moves the token from a page's address, where the page's scripts
// could read it, to a cookie, where they cannot.
func keepInCookie(w http.ResponseWriter, r *http.Request, token string) {
	http.SetCookie(w, &http.Cookie{Name: tokenCookie, Value: token, Path: "/", HttpOnly: true, Secure: isSecure(r), SameSite: http.SameSiteLaxMode})
	// With the host in it, a path such as //example.com leads nowhere else.
	clean := url.URL{Host: r.Host, Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: cleanQuery(r.URL.RawQuery)}
	w.Header().Set("Location", clean.String())
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusSeeOther)
}

// isSecure believes a proxy that says it ended TLS. A client that lies so misleads
// only what serves that client.
func isSecure(r *http.Request) bool {
	return r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https"
}
