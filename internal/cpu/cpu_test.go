package cpu

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"
)

// randomHost has most features, and lacks some leaves and MSRs altogether.
func randomHost(random *rand.Rand) Host {
	entries := []cpuidEntry{{registers: [4]uint32{1: 0x756e6547}}}
	for i, w := range words {
		if i > 0 && w.leaf == words[i-1].leaf && w.subleaf == words[i-1].subleaf || w.subleaf > 0 && random.IntN(3) == 0 {
			continue
		}
		e := cpuidEntry{leaf: w.leaf, subleaf: w.subleaf}
		for i := range e.registers {
			e.registers[i] = random.Uint32() | random.Uint32()
		}
		if w.leaf == addressWidth.leaf {
			e.registers[0] = 0x3900 | uint32(39+random.IntN(14))
		}
		entries = append(entries, e)
	}
	return newHost(entries, savedMSRs[random.IntN(2):], random.Uint64())
}

func TestAFleetsTemplateGivesEveryGuestTheSameCPU(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		hosts := []Host{randomHost(random), randomHost(random), randomHost(random)}
		common := hosts[0].Common(hosts[1].Features).Common(hosts[2].Features)
		text, err := json.Marshal(common.Template())
		if err != nil {
			t.Fatal(err)
		}
		template, err := ParseTemplate(text)
		if err != nil {
			t.Fatal(err)
		}
		for _, h := range hosts {
			fitted, given, err := h.Fit(template)
			want := common
			if want[msrs] = h.Features[msrs]; err != nil || given != want {
				t.Fatalf("seed %d: %v; a guest has %q more, and %q less", seed, err, given.Without(want), want.Without(given))
			}
			for _, leaf := range fitted.CPUID {
				if !h.leaves[[2]uint32{uint32(leaf.Leaf), uint32(leaf.Subleaf)}] {
					t.Fatalf("seed %d: Firecracker would refuse the leaf %#x.%d", seed, leaf.Leaf, leaf.Subleaf)
				}
			}
			if parsed, err := Parse(given.String()); parsed != given || err != nil {
				t.Fatalf("seed %d: %s is read as %v, %v", seed, given, parsed, err)
			}
		}
		if Lacking(hosts[0].String(), hosts[1].String()) == "" || Lacking(common.String(), hosts[1].String()) != "" {
			t.Fatalf("seed %d: only the common features should fit another host", seed)
		}
	}
}

func TestWhatIsLackingIsNamed(t *testing.T) {
	host := func(ebx, width uint32, listed []uint32, capabilities uint64) string {
		return newHost([]cpuidEntry{
			{registers: [4]uint32{1: 0x756e6547}}, {leaf: 7, registers: [4]uint32{1: ebx}}, {leaf: 0x80000008, registers: [4]uint32{width}},
		}, listed, capabilities).String()
	}
	given := host(1<<4|1<<11, 46, []uint32{0x122}, 1<<5)
	for has, want := range map[string]string{
		host(1<<4|1<<11|1<<12, 52, []uint32{0x122, 0x48}, 1<<5|1): "",
		"": "",
		host(1<<6|1<<13, 46, []uint32{0x122}, 1<<5):  "CPUID 0x7.0 EBX bit 4 11",
		host(1<<4|1<<11, 39, []uint32{0x122}, 1<<5):  "addresses of 46 bits",
		host(1<<4|1<<11, 46, []uint32{0x123}, 1<<5):  "MSR 0x122",
		host(1<<4|1<<11, 46, []uint32{0x122}, 1<<19): "MSR 0x10a bit 5 19",
	} {
		if got := Lacking(given, has); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	for _, text := range []string{"2.AAAA", "1.!", "1.gA"} {
		if got := Lacking(text, given); !strings.Contains(got, "upgrade Kiln") {
			t.Errorf("%q gives %q", text, got)
		}
	}
}

// What a snapshot has stored must keep its meaning.
func TestTheTextOfFeatures(t *testing.T) {
	f, err := Parse("1.fwWABAAAEAAAAAAAAAAAAAAAAAAB")
	const want = "addresses of 7 bits; MSR 0x10a bit 0 2; MSR 0x122; CPUID 0x7.0 EBX bit 4; CPUID 0x80000021.0 EAX bit 0"
	if got := f.Without(Features{}); got != want || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestATemplateCannotPromiseWhatTheHostLacks(t *testing.T) {
	host := newHost([]cpuidEntry{{leaf: 7, registers: [4]uint32{1: 1}}, {leaf: 0x80000008, registers: [4]uint32{46}}}, nil, 0)
	for modifier, want := range map[string]string{
		`"leaf": "0x7", "modifiers": [{"register": "ebx", "bitmap": "0b1_xx1x_xxxx1"}]`:    "",
		`"leaf": "0x7", "modifiers": [{"register": "ebx", "bitmap": "0b1xxxxx"}]`:          "CPUID 0x7.0 EBX bit 5",
		`"leaf": "0x80000008", "modifiers": [{"register": "eax", "bitmap": "0b00110100"}]`: "addresses of 52 bits",
		`"leaf": "0x7", "modifiers": [{"register": "ebx", "bitmap": "0b2"}]`:               "not a bitmap",
	} {
		template, err := ParseTemplate([]byte(`{"cpuid_modifiers": [{` + modifier + `}]}`))
		if err == nil {
			_, _, err = host.Fit(template)
		}
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", modifier, err, want)
		}
	}
}
