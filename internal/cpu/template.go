package cpu

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// Vendor returns the first part of a model's name. It is all that a platform with a template has of it.
func Vendor(model string) string {
	vendor, _, _ := strings.Cut(model, "/")
	return vendor
}

// A Template is one of Firecracker's custom CPU templates.
type Template struct {
	Capabilities []string       `json:"kvm_capabilities,omitempty"`
	CPUID        []leafModifier `json:"cpuid_modifiers,omitempty"`
	MSRs         []msrModifier  `json:"msr_modifiers,omitempty"`
}

type leafModifier struct {
	Leaf      number             `json:"leaf"`
	Subleaf   number             `json:"subleaf"`
	Flags     uint32             `json:"flags"`
	Registers []registerModifier `json:"modifiers"`
}

type registerModifier struct {
	Register string `json:"register"`
	Bitmap   bitmap `json:"bitmap"`
}

type msrModifier struct {
	Address number `json:"addr"`
	Bitmap  bitmap `json:"bitmap"`
}

type number uint32

func (n number) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%#x", uint32(n)), nil }

func (n *number) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(string(text), 0, 32)
	*n = number(value)
	return err
}

// A bitmap sets some bits and clears others. Its text has an x for each that it leaves.
type bitmap struct {
	set, clear uint64
	width      int
}

func (b bitmap) apply(value uint64) uint64 { return value&^b.clear | b.set }

func (b bitmap) MarshalText() ([]byte, error) {
	text := []byte("0b")
	for bit := b.width - 1; bit >= 0; bit-- {
		text = append(text, "x01"[b.clear>>bit&1+b.set>>bit&1*2])
	}
	return text, nil
}

func (b *bitmap) UnmarshalText(text []byte) error {
	digits := strings.ReplaceAll(strings.TrimPrefix(string(text), "0b"), "_", "")
	if strings.Trim(digits, "01x") != "" || len(digits) > 64 {
		return fmt.Errorf("%.80q is not a bitmap; write 0b, and then 0, 1 or x for each bit", text)
	}
	*b = bitmap{width: len(digits)}
	for i, digit := range digits {
		switch bit := uint64(1) << (len(digits) - 1 - i); digit {
		case '0':
			b.clear |= bit
		case '1':
			b.set |= bit
		}
	}
	return nil
}

// ParseTemplate reads JSON.
func ParseTemplate(content []byte) (t Template, err error) {
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&t)
	return t, err
}

// advice has the bits that say what is quick or safe, where others say what exists. Firecracker's
// own templates set some of them on any host.
var advice = map[register]uint64{{0x7, 0, "ebx"}: 1 << 9, {0x80000008, 0, "ebx"}: 1<<2 | 1<<18 | 1<<19 | 1<<20}

// Fit returns the template as this host can apply it, and the features that a guest then gets
// of the host. It refuses one that promises what the host lacks.
func (h Host) Fit(t Template) (Template, Features, error) {
	given, promised := h.Features, Features{}
	fitted := Template{Capabilities: t.Capabilities, MSRs: t.MSRs}
	for _, leaf := range t.CPUID {
		var sets bool
		for _, m := range leaf.Registers {
			r := register{uint32(leaf.Leaf), uint32(leaf.Subleaf), m.Register}
			sets = sets || m.Bitmap.set != 0
			if i := slices.IndexFunc(words[:], func(w word) bool { return w.register == r }); i >= 0 {
				given[firstWord+i] &^= m.Bitmap.clear
				promised[firstWord+i] |= m.Bitmap.set &^ words[i].ignored &^ advice[r]
			} else if r == addressWidth {
				given[addressBits] = 1<<(m.Bitmap.apply(uint64(bits.Len64(given[addressBits])))&0xff) - 1
				promised[addressBits] = given[addressBits]
			}
		}
		// Firecracker refuses even to hide a leaf that is not there.
		if h.leaves[[2]uint32{uint32(leaf.Leaf), uint32(leaf.Subleaf)}] || sets {
			fitted.CPUID = append(fitted.CPUID, leaf)
		}
	}
	for _, m := range t.MSRs {
		if m.Address == archCapabilities {
			given[immunities] &= m.Bitmap.apply(given[immunities]^weaknesses) ^ weaknesses
		}
	}
	if lacking := promised.Without(h.Features); lacking != "" {
		return t, given, fmt.Errorf("it promises guests what this host lacks: %s", lacking)
	}
	return fitted, given, nil
}

// Template returns the one that hides all but f. So it also hides what a later host, kernel or
// microcode adds.
func (f Features) Template() (t Template) {
	add := func(r register, b bitmap) {
		last := len(t.CPUID) - 1
		if last < 0 || t.CPUID[last].Leaf != number(r.leaf) || t.CPUID[last].Subleaf != number(r.subleaf) {
			leaf := leafModifier{Leaf: number(r.leaf), Subleaf: number(r.subleaf)}
			if r.leaf == 0x7 || r.leaf == 0xd {
				leaf.Flags = 1 // the subleaf counts
			}
			t.CPUID, last = append(t.CPUID, leaf), last+1
		}
		t.CPUID[last].Registers = append(t.CPUID[last].Registers, registerModifier{r.name, b})
	}
	for i, w := range words {
		if w.leaf == addressWidth.leaf {
			width := uint64(bits.Len64(f[addressBits]))
			add(addressWidth, bitmap{set: width, clear: 0xff &^ width, width: 32})
		}
		add(w.register, bitmap{clear: ^(f[firstWord+i] | w.ignored), width: 32})
	}
	if lacked := ^f[immunities]; f[immunities] != 0 {
		t.MSRs = []msrModifier{{archCapabilities, bitmap{set: lacked & weaknesses, clear: lacked &^ weaknesses, width: 64}}}
	}
	return t
}

// Unhidable returns those of f that no template hides.
func (f Features) Unhidable() Features { return Features{msrs: f[msrs]} }
