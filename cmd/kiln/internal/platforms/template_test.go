package platforms

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
)

func TestTheTemplateOfAMixedFleet(t *testing.T) {
	// The third number of each has its MSRs, and the fourth the features of leaf 1.
	nodes := []struct{ id, rack, model, features string }{
		{"older", "intel", "GenuineIntel/6/85", cpu.Features{0xff, 0, 0b01, 0b011}.String()},
		{"newer", "intel", "GenuineIntel/6/143", cpu.Features{0xfff, 0, 0b11, 0b110}.String()},
		{"one", "mixed", "GenuineIntel/6/85", cpu.Features{0xff}.String()},
		{"other", "mixed", "AuthenticAMD/25/1", cpu.Features{0xff}.String()},
		{"emulator", "silent", "", ""},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var fleet api.Cluster
		var answer any = &fleet
		for _, n := range nodes {
			fleet.Nodes = append(fleet.Nodes, api.ClusterNode{ID: n.id, Labels: map[string]string{"rack": n.rack}})
			if r.Header.Get(api.NodeHeader) == n.id {
				answer = api.Node{ID: n.id, Restorable: api.Restorable{CPU: n.model, CPUFeatures: n.features}}
			}
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	defer server.Close()
	c, err := api.NewClient(server.URL, "key")
	if err != nil {
		t.Fatal(err)
	}

	template, warnings, err := CPUTemplate(t.Context(), c, map[string]string{"rack": "intel"})
	if want := (cpu.Features{0xff, 0, 0b01, 0b010}).Template(); err != nil || !reflect.DeepEqual(template, want) {
		t.Errorf("the template is %v, %v; want %v", template, err, want)
	}
	if len(warnings) != 1 || !strings.Contains(warnings[0], "node newer has MSR 0x1b") {
		t.Errorf("the warnings are %q", warnings)
	}
	for rack, want := range map[string]string{"mixed": "between vendors", "silent": "emulator tells no features", "absent": "no node has those labels"} {
		if _, _, err := CPUTemplate(t.Context(), c, map[string]string{"rack": rack}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("the rack %s gives %v, not %q", rack, err, want)
		}
	}
}
