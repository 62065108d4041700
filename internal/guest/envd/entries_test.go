package envd

import (
	"encoding/json"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestAnEntryHasTheFormOfTheAPIs(t *testing.T) {
	guests, err := json.Marshal(entry{Target: "t"})
	nodes, otherErr := json.Marshal(api.VolumeEntry{Target: "t"})
	if err != nil || otherErr != nil || string(guests) != string(nodes) {
		t.Errorf("the guest writes %s (%v), and the node reads %s (%v)", guests, err, nodes, otherErr)
	}
}
