package httpapi

import (
	"encoding/json"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

func TestGeneratedOpenAPI(t *testing.T) {
	document, err := json.MarshalIndent(New(Config{}).OpenAPI(), "", "  ")
	if err != nil {
		t.Fatal(err)
	}
	testenv.Generated(t, "../../../api/openapi.json", string(document)+"\n")
}
