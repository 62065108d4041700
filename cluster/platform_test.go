package cluster

import (
	"math/rand/v2"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A hint that said no in error would strand a sandbox.
func TestACardFitsWhatItsNodeRestores(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	// Each has all that those before it have, so their counts decide.
	features := []string{cpu.Features{1}.String(), cpu.Features{3}.String(), cpu.Features{7}.String()}
	draw := func() (own api.Platform, also api.Restorable) {
		level := random.IntN(len(features))
		also = api.Restorable{
			CPU: pick("GenuineIntel/6/85", "GenuineIntel/6/143", "AuthenticAMD/25/1"), CPUFeatures: features[level],
			Formats: []string{pick("v8.0.0", "v9.0.0")}, HostKernels: []string{pick("5.10", "6.1")},
		}
		own = api.Platform{
			VMM: "firecracker", Version: pick("v1", "v2"), Format: pick("v9.0.0", "v10.0.0"), HostKernel: pick("6.1", "6.12"), Network: "tap",
			CPU: also.CPU, CPUFeatures: also.CPUFeatures, CPUTemplate: pick("", "", "T2S", "custom-1", "custom-2"),
		}
		if own.CPUTemplate != "" {
			own.CPU, own.CPUFeatures = cpu.Vendor(own.CPU), features[random.IntN(level+1)]
		}
		release1 := random.IntN(5) == 0
		if release1 {
			also = api.Restorable{}
		}
		if release1 || own.CPUTemplate == "T2S" {
			own.CPUFeatures = ""
		}
		return own, also
	}
	fitting := 0
	for range 20_000 {
		own, also := draw()
		saved, _ := draw()
		c, err := decodeCard(card{platform: own, restorable: newRestorable(also)}.encode(nil))
		refusal := vmm.Platform(saved).Unrestorable(vmm.Platform(own), also)
		if hint := (Member{Platform: c.platform, restorable: c.restorable}).Fits(saved); err != nil || hint != (refusal == "") {
			t.Fatalf("%+v on %+v, %+v: the card says %t (%v), and the node %q", saved, own, also, hint, err, refusal)
		} else if hint {
			fitting++
		}
	}
	if fitting < 1000 {
		t.Errorf("only %d fitted", fitting)
	}
}
