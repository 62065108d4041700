package endpoint

import (
	"encoding/pem"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestFind(t *testing.T) {
	const local = "https://127.0.0.1:1"
	locate := func(dir string) (string, string, string, error) {
		switch dir {
		case "node":
			return local, "admin", "ca", nil
		case "private":
			return "", "", "", fs.ErrPermission
		}
		return "", "", "", fs.ErrNotExist
	}
	for _, test := range []struct {
		url, key, dirs string
		want           Endpoint
		fails          string
	}{
		{dirs: "empty private node", want: Endpoint{local, "admin", "ca", ""}},
		{url: "http://far", key: "mine", dirs: "node", want: Endpoint{"http://far", "mine", "", ""}},
		{url: local + "/", dirs: "node", want: Endpoint{local, "admin", "ca", ""}},
		{key: "mine", dirs: "node", want: Endpoint{local, "mine", "ca", ""}},
		{key: "mine", dirs: "private", want: Endpoint{defaultURL, "mine", "", ""}},
		{url: "http://far", dirs: "node", fails: "KILN_API_KEY is not"},
		{url: local + "0", dirs: "node", fails: "KILN_API_KEY is not"},
		{dirs: "empty private", fails: "sudo"},
		{dirs: "empty", fails: "kiln node"},
	} {
		env := map[string]string{"KILN_URL": test.url, "KILN_API_KEY": test.key}
		got, err := Find(func(name string) string { return env[name] }, strings.Fields(test.dirs), locate)
		if got != test.want || (err != nil && (test.fails == "" || !strings.Contains(err.Error(), test.fails))) {
			t.Errorf("%+v: %+v, %v", test, got, err)
		}
	}
}

func TestCAFile(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") }))
	defer server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	for file, trusted := range map[string]bool{ca: true, "": false, os.DevNull: false, ca + "x": false} {
		c, err := Endpoint{URL: server.URL, Key: "key", CAFile: file}.Client()
		if err == nil {
			_, err = c.Node(t.Context())
		}
		if (err == nil) != trusted || (err != nil && !strings.Contains(err.Error(), "KILN_CA_FILE")) {
			t.Errorf("%q: %v", file, err)
		}
	}
}
