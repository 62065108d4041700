package registry

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
)

func TestAnUploadMayTakeLongerThanASilence(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
	defer server.Close()
	const patience = time.Second
	g := newGuard(endpoint{host: server.Listener.Addr().String(), plainHTTP: true}, &tls.Config{}, patience)
	defer g.close()
	body, sender := io.Pipe()
	go func() {
		defer sender.Close()
		for range 30 {
			time.Sleep(patience / 20)
			_, _ = sender.Write([]byte("more"))
		}
	}()
	reply, err := (&http.Client{Transport: g}).Post(server.URL, "text/plain", body)
	if err != nil {
		t.Fatal(err)
	}
	_ = reply.Body.Close()
}
