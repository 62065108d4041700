package api

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"time"
	"unicode"
)

// Client calls one node. It is safe for concurrent use. A call that the node
// refuses returns an *Error; see CodeOf. Calls have no deadline but their context's.
type Client struct {
	base     string // with no slash at the end
	key      string
	tenant   string // to act as
	node     string // to address
	http     *http.Client
	patience time.Duration
	pins     []string // the only fingerprints to trust, if any
}

// An Option adjusts a Client.
type Option func(*Client)

// WithHTTPClient sends requests through h, for a private CA or a proxy. Its
// Timeout should be zero, since that also cuts streams short.
func WithHTTPClient(h *http.Client) Option {
	return func(c *Client) {
		copied := *h
		c.http = &copied
	}
}

// WithReattachTimeout sets how long a broken stream tries to reach the node
// again. The default is two minutes.
func WithReattachTimeout(d time.Duration) Option {
	return func(c *Client) { c.patience = d }
}

// NewClient returns a client of the node at nodeURL, such as
// "http://127.0.0.1:7070". It makes no request.
func NewClient(nodeURL, key string, opts ...Option) (*Client, error) {
	u, err := url.Parse(strings.TrimSpace(nodeURL))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" ||
		u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("a node's URL has the form http://HOST:PORT or https://HOST:PORT, with no user name or query")
	}
	key = strings.TrimSpace(key)
	if strings.ContainsFunc(key, unicode.IsControl) {
		return nil, errors.New("the API key has a line break or another control character in it")
	}
	c := &Client{base: strings.TrimRight(u.String(), "/"), key: key, http: &http.Client{}, patience: 2 * time.Minute}
	for _, opt := range opts {
		opt(c)
	}
	if c.pins != nil {
		if err := c.pin(); err != nil {
			return nil, err
		}
	}
	if c.http.CheckRedirect == nil {
		// Following a redirect would turn a POST or DELETE into a GET that succeeds.
		c.http.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	}
	return c, nil
}

// CloseIdleConnections makes the next call open a new connection.
func (c *Client) CloseIdleConnections() { c.http.CloseIdleConnections() }

// Node describes the node.
func (c *Client) Node(ctx context.Context) (*Node, error) {
	return call[Node](ctx, c, request{method: http.MethodGet, path: []string{"node"}})
}

// Metrics returns the node's metrics in Prometheus's text format. It needs an operator's key.
func (c *Client) Metrics(ctx context.Context) ([]byte, error) {
	return c.read(ctx, request{method: http.MethodGet, root: "/metrics"})
}

type request struct {
	method string
	root   string   // if not /v1
	path   []string // below /v1, not yet escaped
	query  url.Values
	key    string // of idempotency

	value     any       // sent as JSON, or else
	body      io.Reader // sent as it is, and not closed
	mediaType string    // of body

	answered func(http.Header) // if set, is shown a successful response's header
}

// queryOf makes a query of those texts and times that are set.
func queryOf(texts map[string]string, times map[string]time.Time) url.Values {
	query := url.Values{}
	for name, value := range texts {
		if value != "" {
			query.Set(name, value)
		}
	}
	for name, at := range times {
		if !at.IsZero() {
			query.Set(name, at.Format(time.RFC3339Nano))
		}
	}
	return query
}

// send returns the body of a successful response.
func (c *Client) send(ctx context.Context, r request) (io.ReadCloser, error) {
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{
		GetConn: func(string) { connected.Store(false) },
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	}
	req, err := c.newRequest(httptrace.WithClientTrace(ctx, trace), r)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if wrapped, ok := errors.AsType[*url.Error](err); ok {
			err = wrapped.Err
		}
		return nil, &linkError{node: c.base, connected: connected.Load(), cause: err}
	}
	if resp.StatusCode/100 != 2 {
		defer resp.Body.Close()
		return nil, c.refusal(resp)
	}
	if r.answered != nil {
		r.answered(resp.Header)
	}
	return resp.Body, nil
}

func (c *Client) newRequest(ctx context.Context, r request) (*http.Request, error) {
	target := c.base + cmp.Or(r.root, "/v1")
	for _, segment := range r.path {
		// Servers and proxies fold these away, which would address another object.
		if segment == "" || segment == "." || segment == ".." {
			return nil, Errorf(CodeInvalidRequest, "%q is not an id or a name", segment)
		}
		target += "/" + url.PathEscape(segment)
	}
	if len(r.query) > 0 {
		target += "?" + r.query.Encode()
	}
	if r.value != nil {
		encoded, err := json.Marshal(r.value)
		if err != nil {
			return nil, fmt.Errorf("encode the request: %w", err)
		}
		r.body, r.mediaType = bytes.NewReader(encoded), "application/json"
	}
	req, err := http.NewRequestWithContext(ctx, r.method, target, r.body)
	if err != nil {
		return nil, err
	}
	if c.key != "" {
		req.Header.Set("Authorization", "Bearer "+c.key)
	}
	if c.tenant != "" {
		req.Header.Set(TenantHeader, c.tenant)
	}
	if c.node != "" {
		req.Header.Set(NodeHeader, c.node)
	}
	if r.mediaType != "" {
		req.Header.Set("Content-Type", r.mediaType)
	}
	if r.key != "" {
		if strings.ContainsFunc(r.key, unicode.IsControl) {
			return nil, Errorf(CodeInvalidRequest, "the idempotency key %q has a control character in it", r.key)
		}
		req.Header.Set(IdempotencyKeyHeader, r.key)
	}
	if r.body != nil && req.GetBody == nil {
		req.Body = interruptible(ctx, r.body)
	}
	return req, nil
}

// interruptible lets ctx end a request whose body is blocked in Read, which
// net/http would wait for. Closing the result does not close body.
func interruptible(ctx context.Context, body io.Reader) io.ReadCloser {
	r, w := io.Pipe()
	stop := context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })
	go func() {
		defer stop()
		_, err := io.Copy(w, body)
		w.CloseWithError(err)
	}()
	return r
}

// refusal reads an unsuccessful response. One that is not a node's, such as a
// proxy's page, becomes an Error with a status and no code.
func (c *Client) refusal(resp *http.Response) *Error {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
	problem := &Error{}
	if json.Unmarshal(body, problem) != nil || problem.Code == "" || problem.Detail == "" {
		said := strings.Join(strings.Fields(string(body)), " ")
		if location := resp.Header.Get("Location"); location != "" {
			said = location
		}
		problem = &Error{
			Title:  http.StatusText(resp.StatusCode),
			Detail: fmt.Sprintf("%s answered %d %.200q, which is not a Kiln node's answer; check the URL and any proxy on the way", c.base, resp.StatusCode, said),
		}
	}
	problem.Status, problem.RequestID = resp.StatusCode, resp.Header.Get(RequestIDHeader)
	return problem
}

// do makes a call that returns nothing.
func (c *Client) do(ctx context.Context, r request) error {
	body, err := c.send(ctx, r)
	if err != nil {
		return err
	}
	return body.Close()
}

// call makes a call that returns one JSON value.
func call[T any](ctx context.Context, c *Client, r request) (*T, error) {
	encoded, err := c.read(ctx, r)
	if err != nil {
		return nil, err
	}
	value := new(T)
	if err := json.Unmarshal(encoded, value); err != nil {
		return nil, c.garbled(err)
	}
	return value, nil
}

// callValue is call for an answer of which one field is wanted. It is zero after a failure.
func callValue[T any](ctx context.Context, c *Client, r request) (zero T, _ error) {
	value, err := call[T](ctx, c, r)
	if err != nil {
		return zero, err
	}
	return *value, nil
}

// read returns a response's whole body, which also lets the connection be used again.
func (c *Client) read(ctx context.Context, r request) ([]byte, error) {
	body, err := c.send(ctx, r)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	content, err := io.ReadAll(body)
	if err != nil {
		return nil, c.broken(ctx, err)
	}
	return content, nil
}

// broken explains a response that ended early.
func (c *Client) broken(ctx context.Context, cause error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return &linkError{node: c.base, connected: true, cause: cause}
}

func (c *Client) garbled(cause error) error {
	return fmt.Errorf("the answer from %s is not a Kiln node's (%w); check the URL", c.base, cause)
}

// linkError is a failure of the way to the node, not an answer from it.
type linkError struct {
	node      string
	connected bool // the node may have seen the request
	cause     error
}

func (e *linkError) Error() string {
	if e.connected {
		return fmt.Sprintf("the connection to the node at %s broke: %v", e.node, e.cause)
	}
	remedy := "check the URL, and that `kiln node` is running there"
	if _, ok := errors.AsType[*tls.CertificateVerificationError](e.cause); ok {
		remedy = "use a name that its certificate has, and trust the authority that signed it (for the kiln command, set KILN_CA_FILE), " +
			"or pin the fingerprint that an appliance's console shows (KILN_FINGERPRINT)"
	}
	if errors.Is(e.cause, errOtherKey) {
		remedy = "check the URL, and compare the fingerprint with the one on the host's console"
	}
	return fmt.Sprintf("cannot reach the node at %s: %v; %s", e.node, e.cause, remedy)
}

func (e *linkError) Unwrap() error { return e.cause }
