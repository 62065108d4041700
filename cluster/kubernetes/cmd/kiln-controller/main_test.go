package main

import (
	"os/exec"
	"strings"
	"testing"
)

func TestOfKilnItUsesOnlyThePublicAPI(t *testing.T) {
	const kiln = "github.com/kilnvm/kiln/"
	listing, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(listing), kiln+"api\n") {
		t.Fatalf("go list: %v", err)
	}
	for name := range strings.FieldsSeq(string(listing)) {
		if strings.HasPrefix(name, kiln) && name != kiln+"api" && !strings.HasPrefix(name, kiln+"cluster/kubernetes/") {
			t.Errorf("it imports %s", name)
		}
	}
}
