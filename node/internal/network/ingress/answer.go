package ingress

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// confineHeaders keeps a guest's answer from speaking for anything but its own port.
func confineHeaders(header http.Header, t target) {
	header.Del(api.ErrorHeader)
	if t.call != nil {
		header.Del(api.RequestIDHeader)
	}
	header.Del("Alt-Svc")
	header.Del("X-Accel-Redirect") // an order to a proxy in front of the node
	header.Del("Clear-Site-Data")  // its "cookies" are those of the whole domain
	var cookies []string
	for _, cookie := range header["Set-Cookie"] {
		if parts := strings.Split(cookie, ";"); !hasName(parts[0], tokenCookie) {
			attributes := slices.DeleteFunc(parts[1:], func(attribute string) bool { return hasName(attribute, "Domain") })
			cookies = append(cookies, strings.Join(parts[:1+len(attributes)], ";"))
		}
	}
	header["Set-Cookie"] = cookies
	if t.ownOrigin {
		return
	}
	// The address is also the API's and every other sandbox's. No cache may keep
	// the answer under it, and no browser may give the answer its origin.
	for _, name := range []string{"Strict-Transport-Security", "Service-Worker-Allowed", "CDN-Cache-Control", "Surrogate-Control", "X-Accel-Expires"} {
		header.Del(name)
	}
	header.Set("Cache-Control", "no-store")
	header.Add("Content-Security-Policy", "sandbox")
	header.Set("X-Content-Type-Options", "nosniff")
}

func hasName(pair, name string) bool {
	key, _, _ := strings.Cut(pair, "=")
	return strings.EqualFold(strings.TrimSpace(key), name)
}

// refuse answers in the node's own name.
func refuse(w http.ResponseWriter, p *api.Error) {
	markAsOwn(w.Header(), p, api.MediaProblem)
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p)
}

func markAsOwn(header http.Header, p *api.Error, mediaType string) {
	header.Set("Content-Type", mediaType)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	header.Set(api.ErrorHeader, string(p.Code))
	if p.Code == api.CodeUnauthorized {
		header.Set("WWW-Authenticate", api.TokenHeader)
	}
}
