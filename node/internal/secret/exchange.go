package secret

import (
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/network/relay"
	"github.com/kilnvm/kiln/node/internal/secret/mask"
	"github.com/kilnvm/kiln/node/internal/secret/permit"
	"github.com/kilnvm/kiln/node/internal/secret/sigv4"
)

// maxUses bounds how far a request can grow.
const maxUses = 16

// An exchange is one request of a guest's, and its reply.
type exchange struct {
	*interceptor
	access    api.Access
	route     egress.Route
	transport http.RoundTripper
	ruled     http.Header    // what a rule sets
	signing   *sigv4.Request // nil unless it is for AWS

	hidden         mask.Set
	hiddenInErrors []string
	takesGzip      bool
	placements     int
}

// A refusal is the node's own answer to a request.
type refusal struct {
	status int
	reason string
}

func (r *refusal) Error() string { return r.reason }

func refuse(status int, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

func (x *exchange) serve(w http.ResponseWriter, r *http.Request) {
	defer x.busy.Add(-1)
	if x.busy.Add(1) > maxRequests {
		x.fail(w, r, refuse(http.StatusTooManyRequests, "a sandbox can have at most %d intercepted requests under way; let some end first", maxRequests))
		return
	}
	defer func() { x.signing.Close() }()
	for _, step := range []func(*http.Request) error{x.admit, x.prepareForAWS, x.inject, x.injectLogins, x.applyRule} {
		if err := step(r); err != nil {
			x.fail(w, r, err)
			return
		}
	}
	if x.answerForGoogle(w, r) {
		return
	}
	// A server may answer while the request's body is still on its way.
	_ = http.NewResponseController(w).EnableFullDuplex()
	proxy := httputil.ReverseProxy{
		Rewrite: x.rewrite, Transport: x.transport, ModifyResponse: x.maskReply, ErrorHandler: x.fail,
		FlushInterval: -1, ErrorLog: silent,
	}
	proxy.ServeHTTP(replyWriter{w, &x.hidden}, r)
}

// admit refuses a request for another host, and one that would turn the connection
// into something whose requests the node could not see.
func (x *exchange) admit(r *http.Request) error {
	port := strconv.Itoa(int(x.route.Port))
	for _, authority := range append([]string{r.Host}, r.Header["Host"]...) {
		if plainHost(strings.TrimSuffix(authority, ":"+port)) != x.route.Host {
			return refuse(http.StatusMisdirectedRequest, "this connection is to %s, and the request is for %.100q", x.route.Host, authority)
		}
	}
	if r.Method == http.MethodConnect || r.URL.Opaque != "" {
		return refuse(http.StatusForbidden, "a connection to %s carries only requests for its own paths", x.route.Host)
	}
	for _, protocol := range r.Header["Upgrade"] {
		if !strings.EqualFold(protocol, "websocket") {
			return refuse(http.StatusForbidden, "a connection to %s can be upgraded only to a WebSocket", x.route.Host)
		}
	}
	return nil
}

// inject puts in the values of the secrets that are bound to this host. All of them
// are to be masked, used or not: a server may echo what an earlier request sent.
func (x *exchange) inject(r *http.Request) error {
	for _, e := range x.secretsFor(x.route.Host) {
		l := x.service.resolve(r.Context(), x.Tenant, e)
		if len(l.values) == 0 {
			return unavailable(e, l)
		}
		for _, value := range l.values {
			x.hidden.Add(value)
		}
		err := x.substitute(r.Header, e.Secret, func() (string, error) {
			if l.err != nil {
				return "", unavailable(e, l)
			}
			return l.values[0], x.permit(e, r)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// permit holds a request that is to get a secret to that secret's rules.
func (x *exchange) permit(e *entry, r *http.Request) error {
	if err := permit.Check(e.Allow, e.Deny, x.route.Host, r); err != nil {
		return refuse(http.StatusForbidden, "the secret %s: %v", e.Name, err)
	}
	return nil
}

func unavailable(e *entry, l lease) error {
	return refuse(http.StatusServiceUnavailable, "the secret %s is unavailable: %v", e.Name, l.err)
}

// substitute replaces a secret's placeholder in all of a header. It asks for the value only if
// it finds one.
func (x *exchange) substitute(header http.Header, e api.Secret, value func() (string, error)) error {
	for name, fields := range header {
		for i := range fields {
			if err := x.substituteField(name, &fields[i], e, value); err != nil {
				return err
			}
		}
	}
	return nil
}

func (x *exchange) substituteField(name string, field *string, e api.Secret, value func() (string, error)) error {
	text, basic := *field, false
	if scheme, encoded, _ := strings.Cut(text, " "); strings.EqualFold(scheme, "Basic") {
		decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(encoded), "="))
		if basic = err == nil; basic {
			text = string(decoded)
		}
	}
	uses := strings.Count(text, e.Placeholder)
	switch x.placements += uses; {
	case uses == 0:
		return nil
	case !slices.Contains(e.Headers, name):
		return refuse(http.StatusForbidden, "the secret %s goes only into %s; to use it in %.64s, set it again with that among its headers",
			e.Name, strings.Join(e.Headers, " and "), name)
	case x.placements > maxUses:
		return refuse(http.StatusForbidden, "a request can hold at most %d placeholders", maxUses)
	}
	found, err := value()
	if err != nil {
		return err
	}
	if *field = strings.ReplaceAll(text, e.Placeholder, found); basic {
		encoded := base64.StdEncoding.EncodeToString([]byte(*field))
		x.hidden.AddExact(strings.TrimRight(encoded, "="))
		*field = "Basic " + encoded
	}
	return nil
}

func (x *exchange) rewrite(r *httputil.ProxyRequest) {
	relay.Verbatim(r)
	target := r.Out.URL
	target.Scheme, target.User, target.Host = "https", nil, net.JoinHostPort(x.route.Host, strconv.Itoa(int(x.route.Port)))
	// Any earlier, and the guest could have a header dropped by naming it in Connection.
	maps.Copy(r.Out.Header, x.ruled)
	if !x.hidden.Empty() {
		x.askForReadableReply(r.Out.Header)
	}
	if x.signing != nil {
		x.signing.Sign(r.Out)
	}
}

// fail answers in the server's stead, and logs the decision if it was the node's.
func (x *exchange) fail(w http.ResponseWriter, r *http.Request, err error) {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		err = refuse(http.StatusBadGateway, "nothing was sent to %s: %v; if it has a private CA, the operator adds that to secrets.ca_file", x.route.Host, err)
	}
	answer, refused := errors.AsType[*refusal](err)
	if !refused {
		answer = &refusal{http.StatusBadGateway, fmt.Sprintf("the request to %s failed: %v", x.route.Host, err)}
	}
	// An error of the transport's can quote the server.
	reason := x.hidden.String(answer.reason)
	if refused {
		x.route.Deny(reason)
	}
	if sigv4.IsSigned(r) {
		sigv4.Error(w, "kiln: "+reason, answer.status)
	} else {
		http.Error(w, "kiln: "+reason, answer.status)
	}
}
