package main

import (
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/endpoint"
)

func TestSandboxesAreReachedWherePortsAreServed(t *testing.T) {
	for listen, want := range map[int]string{0: "https://[::1]:7070", 8443: "https://[::1]:8443"} {
		variables, err := sdkVariables(endpoint.Endpoint{URL: "https://[::1]:7070"}, api.Ports{Listen: listen})
		if err != nil || variables["E2B_SANDBOX_URL"] != want || variables["E2B_API_URL"] != "https://[::1]:7070" || variables["E2B_DOMAIN"] == "" {
			t.Errorf("with ports on %d: %v, %v", listen, variables, err)
		}
	}
}
