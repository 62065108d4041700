package relay

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
)

// Verbatim undoes what net/http changes in a request that it passes on: it would escape the
// path anew, drop parts of the query, and remove the headers of earlier proxies.
func Verbatim(pr *httputil.ProxyRequest) {
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	// A URL takes a path that starts with two slashes for a host, so that alone is escaped anew.
	path, _, _ := strings.Cut(pr.In.RequestURI, "?")
	if meant, _ := url.PathUnescape(path); meant == pr.In.URL.Path && strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "//") {
		pr.Out.URL.Opaque = path
	}
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := pr.In.Header[name]; values != nil && pr.Out.Header[name] == nil {
			pr.Out.Header[name] = values
		}
	}
	// The values arrive in this map, with the end of the body.
	pr.Out.Trailer = pr.In.Trailer
}

// AddNothing keeps net/http from making up the headers that an answer lacks.
func AddNothing(answer http.Header) {
	for _, name := range []string{"Content-Type", "Date"} {
		if _, present := answer[name]; !present {
			answer[name] = nil
		}
	}
}
