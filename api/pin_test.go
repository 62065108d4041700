package api

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func TestAPinHoldsForEveryKindOfCall(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1); r.Header.Get("Upgrade") != "" {
			w.Header().Set("Connection", "Upgrade")
			w.Header().Set("Upgrade", TunnelProtocol)
			w.WriteHeader(http.StatusSwitchingProtocols)
			return
		}
		_, _ = io.WriteString(w, `{"done": true}`+"\n")
	}))
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	right, wrong := Fingerprint(server.Certificate()), strings.Repeat("0", 64)

	calls := map[string]func(*Client) error{
		"a call":   func(c *Client) error { _, err := c.AsTenant("a").Node(t.Context()); return err },
		"a stream": func(c *Client) error { return c.Drain(t.Context(), "a", nil) },
		"a tunnel": func(c *Client) error {
			tunnel, err := c.Dial(t.Context(), "a", 80)
			if err == nil {
				err = tunnel.Close()
			}
			return err
		},
		"the certificate": func(c *Client) error {
			certificate, err := c.Certificate(t.Context())
			if err == nil && !certificate.Equal(server.Certificate()) {
				t.Errorf("got the certificate of %s", certificate.Subject)
			}
			return err
		},
	}
	for name, test := range map[string]struct {
		options []Option
		refusal string
	}{
		"the right pin":    {[]Option{WithFingerprint(" " + strings.ToUpper(right[:2]+":"+right[2:]))}, ""},
		"one of two":       {[]Option{WithFingerprint(wrong), WithFingerprint(right), WithHTTPClient(&http.Client{})}, ""},
		"no pin":           {nil, "KILN_FINGERPRINT"},
		"a wrong pin":      {[]Option{WithFingerprint(wrong)}, "it has " + right},
		"a trusted signer": {[]Option{WithFingerprint(wrong), WithHTTPClient(server.Client())}, "it has " + right},
	} {
		c, err := NewClient(server.URL, "key", test.options...)
		if err != nil {
			t.Fatal(err)
		}
		for kind, call := range calls {
			before := requests.Load()
			err := call(c)
			if sent := requests.Load() > before; sent != (test.refusal == "") || (err == nil) != sent || err != nil && !strings.Contains(err.Error(), test.refusal) {
				t.Errorf("%s with %s: %v; the key was sent: %t", kind, name, err, sent)
			}
		}
	}
}

func TestAPinThatCouldNotHoldIsRefused(t *testing.T) {
	pin := WithFingerprint(strings.Repeat("0", 64))
	for want, test := range map[string]struct {
		url     string
		options []Option
	}{
		"no TLS":          {"http://127.0.0.1:1", []Option{pin}},
		"64 hexadecimal":  {"https://127.0.0.1:1", []Option{WithFingerprint("")}},
		"*http.Transport": {"https://127.0.0.1:1", []Option{pin, WithHTTPClient(&http.Client{Transport: http.NewFileTransport(http.Dir("."))})}},
	} {
		if _, err := NewClient(test.url, "key", test.options...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
