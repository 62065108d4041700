package httpapi

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"testing"
)

var update = flag.Bool("update", false, "rewrite api/openapi.json")

func TestOpenAPIIsCurrent(t *testing.T) {
	const path = "../../../api/openapi.json"
	want, err := json.MarshalIndent(New(Config{}).OpenAPI(), "", "  ")
	if want = append(want, '\n'); err == nil && *update {
		err = os.WriteFile(path, want, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
	if got, _ := os.ReadFile(path); !bytes.Equal(got, want) {
		t.Error("api/openapi.json is stale; run `make generate`")
	}
}
