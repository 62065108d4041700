package e2b

import (
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"testing"
)

func TestALocalRequestKeepsItsBodyOnTheWayToAnotherNode(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	}))
	defer other.Close()
	forward := &httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}}
	client := &http.Client{Transport: &localTransport{handler: forward, log: slog.Default()}}
	for _, text := range []string{"", "content"} {
		for kind, body := range map[string]io.Reader{"known": strings.NewReader(text), "unknown": io.MultiReader(strings.NewReader(text))} {
			response, err := client.Post(other.URL, "", body)
			if err != nil {
				t.Fatal(err)
			}
			arrived, err := io.ReadAll(response.Body)
			if _ = response.Body.Close(); err != nil || string(arrived) != text {
				t.Errorf("%q, of %s length, arrived as %q, %v", text, kind, arrived, err)
			}
		}
	}
}
