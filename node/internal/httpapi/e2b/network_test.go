package e2b

import (
	"slices"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestADomainIsOpenOnTheWebsPortsAlone(t *testing.T) {
	for entry, want := range map[string][]string{
		"github.com":    {"github.com:80", "github.com:443"},
		"*.github.com":  {"*.github.com:80", "*.github.com:443"},
		"*":             {"*:80", "*:443"},
		"github.com:22": {"github.com:22"},
		"github.com:80": {"github.com:80"},
		"8.8.8.0/24":    {"8.8.8.0/24"},
		"2606:4700::1":  {"2606:4700::1"},
	} {
		for _, o := range []outbound{{AllowOut: []string{entry}, DenyOut: []string{allTraffic}}, {AllowOut: []string{entry}}} {
			policy, err := o.policy(o.DenyOut == nil)
			if err != nil || !slices.Equal(policy.Allow, want) {
				t.Fatalf("%s became %+v, %v; want %q", entry, policy, err, want)
			}
			if shown := showNetwork(api.Access{Egress: policy})["allowOut"].([]string); !slices.Equal(shown, o.AllowOut) {
				t.Errorf("%s is shown as %q", entry, shown)
			}
		}
	}
}
