package api

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
)

// A client whose other calls use HTTP/2 must still be able to upgrade.
func TestDialOverTLS(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.String() != "/v1/sandboxes/s/tunnel?port=22" {
			_, _ = io.WriteString(w, `{"id":"`+r.Proto+`"}`)
			return
		}
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: kiln-tcp\r\n\r\nfirst ")
		all, _ := io.ReadAll(conn)
		_, _ = conn.Write(all)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	c, err := NewClient(server.URL, "key", WithHTTPClient(server.Client()))
	if err != nil {
		t.Fatal(err)
	}
	if node, err := c.Node(t.Context()); err != nil || node.ID != "HTTP/2.0" {
		t.Fatal(node, err)
	}
	tunnel, err := c.Dial(t.Context(), "s", 22)
	if err != nil {
		t.Fatal(err)
	}
	defer tunnel.Close()
	_, _ = io.WriteString(tunnel, "second")
	if err := tunnel.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(tunnel); string(got) != "first second" {
		t.Errorf("got %q: %v", got, err)
	}
	if _, err := c.Dial(t.Context(), "other", 22); err == nil {
		t.Error("an answer of 200 was taken for a tunnel")
	}
}
