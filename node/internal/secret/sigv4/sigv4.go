// Package sigv4 signs anew, with a real key, a request to AWS that a guest has signed with any.
package sigv4

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
)

const hashHeader = "X-Amz-Content-Sha256"

// A Refusal says why a request is not signed.
type Refusal struct {
	Status int
	Reason string
}

func (r *Refusal) Error() string { return r.Reason }

// IsSigned reports whether a request has one of AWS's signatures in its header.
func IsSigned(r *http.Request) bool { return strings.HasPrefix(r.Header.Get("Authorization"), "AWS4-") }

// Error answers in a form whose message AWS's clients show.
func Error(w http.ResponseWriter, message string, status int) {
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, "<ErrorResponse><Error><Code>KilnRefused</Code><Message>")
	_ = xml.EscapeText(w, []byte(message))
	_, _ = io.WriteString(w, "</Message></Error></ErrorResponse>\n")
}

// A Request is one that is ready to be signed.
type Request struct {
	key                   aws.Credentials
	region, service, hash string
	headers               []string // those that the guest has signed
	body                  *heldBody
}

var (
	authorization = regexp.MustCompile(`^AWS4-HMAC-SHA256 +Credential=[^/]*/\d{8}/([\w-]{1,64})/([\w.-]{1,64})/aws4_request, *SignedHeaders=([^,]*),`)
	hexHash       = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// Prepare reads the guest's signature. If the guest gives no hash of the body, it reads that too,
// in room that take grants, and gives r another. Close must follow a success.
func Prepare(r *http.Request, key aws.Credentials, take Take) (*Request, error) {
	parts := authorization.FindStringSubmatch(r.Header.Get("Authorization"))
	if parts == nil {
		return nil, &Refusal{http.StatusForbidden, "the node signs only by AWS4-HMAC-SHA256, and so for no endpoint of several regions"}
	}
	s := &Request{key: key, region: parts[1], service: parts[2], headers: strings.Split(parts[3], ";"), hash: r.Header.Get(hashHeader)}
	isSTS := strings.EqualFold(s.service, "sts")
	switch {
	case s.hash == "" || isSTS:
	case hexHash.MatchString(s.hash), s.hash == "UNSIGNED-PAYLOAD", s.hash == "STREAMING-UNSIGNED-PAYLOAD-TRAILER":
		return s, nil
	default:
		return nil, &Refusal{http.StatusForbidden, fmt.Sprintf("the node cannot sign a body that is sent as %.64q, since each chunk has a signature; turn the client's chunked signing off", s.hash)}
	}
	var err error
	if s.body, err = hold(r.Body, take); err != nil {
		return nil, err
	}
	sum := sha256.New()
	for _, chunk := range s.body.chunks {
		sum.Write(chunk)
	}
	if s.hash, r.Body = hex.EncodeToString(sum.Sum(nil)), s.body; isSTS && !asksWhoItIs(r, s.body.chunks) {
		s.Close()
		return nil, &Refusal{http.StatusForbidden, "of STS's calls the node signs only GetCallerIdentity, since others give the guest a credential; give the sandbox the role that it needs"}
	}
	return s, nil
}

// asksWhoItIs reports that no reading of a request finds another call in it.
func asksWhoItIs(r *http.Request, body [][]byte) bool {
	form, err := url.ParseQuery(r.URL.RawQuery + "&" + string(body[0]))
	form.Del("Version")
	return err == nil && len(body) == 1 && form.Encode() == "Action=GetCallerIdentity" &&
		r.URL.Path == "/" && r.Header["X-Amz-Target"] == nil && r.Header["Content-Encoding"] == nil
}

// Close gives up the body, if one is held. s may be nil.
func (s *Request) Close() {
	if s != nil && s.body != nil {
		_ = s.body.Close()
	}
}

// Sign replaces the signature of the request as it is to be sent.
func (s *Request) Sign(r *http.Request) {
	r.Header.Del("X-Amz-Security-Token")
	// The signer takes in all headers, and writes the query anew.
	signed := &http.Request{Method: r.Method, URL: new(*r.URL), Host: r.Host, Header: http.Header{}}
	for name, values := range r.Header {
		if lower := strings.ToLower(name); lower != "authorization" && (strings.HasPrefix(lower, "x-amz-") || slices.Contains(s.headers, lower)) {
			signed.Header[name] = values
		}
	}
	signer := v4.NewSigner(func(o *v4.SignerOptions) {
		o.DisableURIPathEscaping = slices.Contains([]string{"s3", "s3-outposts", "s3-object-lambda", "s3express"}, s.service)
	})
	// It fails only in making a presigned URL. The guest's signature would then go, and be refused.
	_ = signer.SignHTTP(r.Context(), s.key, signed, s.hash, s.service, s.region, time.Now())
	for name, values := range signed.Header {
		r.Header[name] = values
	}
	r.Host = signed.Host
}
