// Package cpu says which of a processor's features and MSRs a guest is given, whether another host
// has them all, and which template hides what some hosts lack.
package cpu

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"math/bits"
	"strings"
)

// A register is one of the four that a leaf of CPUID fills.
type register struct {
	leaf, subleaf uint32
	name          string
}

// A word is a register whose bits are features.
type word struct {
	register
	// ignored has the bits that Firecracker or the guest sets, whatever the host has.
	ignored uint64
}

// words may only grow, at the end, since a snapshot's features are stored in their order.
var words = [...]word{
	{register{0x1, 0, "ecx"}, 1<<15 | 1<<24 | 1<<27 | 1<<31},
	{register{0x1, 0, "edx"}, 1 << 28},
	{register{0x7, 0, "ebx"}, 1<<6 | 1<<13},
	{register{0x7, 0, "ecx"}, 1<<4 | 1<<5},
	{register{0x7, 0, "edx"}, 0},
	{register{0x7, 1, "eax"}, 0},
	{register{0x7, 1, "edx"}, 0},
	{register{0x7, 2, "edx"}, 0},
	{register{0xd, 0, "eax"}, 0},
	{register{0xd, 1, "eax"}, 0},
	{register{0xd, 1, "ecx"}, 0},
	{register{0x40000001, 0, "eax"}, 0},
	{register{0x80000001, 0, "ecx"}, 1 << 22},
	{register{0x80000001, 0, "edx"}, 0},
	{register{0x80000007, 0, "edx"}, 0},
	{register{0x80000008, 0, "ebx"}, 0},
	{register{0x80000021, 0, "eax"}, 0},
}

// savedMSRs are those of KVM's list that Firecracker puts in a snapshot, and must be able to set
// again. No template takes one out. They too may only grow.
var savedMSRs = []uint32{
	0x10, 0x1b, 0x34, 0x3a, 0x3b, 0x48, 0x8b, 0x9e, 0xce, 0x122, 0x140, 0x174, 0x175, 0x176, 0x17a, 0x1a0, 0x1fc, 0x277, 0x6e0, 0xda0,
	0xc0000081, 0xc0000082, 0xc0000083, 0xc0000084, 0xc0000102, 0xc0000103, 0xc0010015,
	0x4b564d00, 0x4b564d01, 0x4b564d02, 0x4b564d03, 0x4b564d04, 0x4b564d05, 0x4b564d06, 0x4b564d07,
}

// The places in Features.
const (
	// addressBits has as many low bits set as a physical address is wide.
	addressBits = iota
	// immunities is Intel's MSR archCapabilities, with its weaknesses turned over. Its top bit
	// says that the guest has it at all.
	immunities
	// msrs has a bit for each of savedMSRs.
	msrs
	firstWord
)

// archCapabilities tells a guest which mitigations it can do without. Two of its bits, RSBA and
// RRSBA, tell it the opposite.
const archCapabilities, weaknesses = 0x10a, 1<<2 | 1<<19

// addressWidth has that width in its low byte.
var addressWidth = register{0x80000008, 0, "eax"}

// Features has a bit for each thing that a guest may rely on.
type Features [firstWord + len(words)]uint64

// textFormat begins the text of Features.
const textFormat = "1."

// String is short, since each sandbox's record has it.
func (f Features) String() string {
	var packed []byte
	for _, value := range f {
		packed = binary.AppendUvarint(packed, value)
	}
	return textFormat + base64.RawURLEncoding.EncodeToString(packed)
}

// Parse reverses String. It skips the words that a later release has added.
func Parse(text string) (f Features, err error) {
	encoded, known := strings.CutPrefix(text, textFormat)
	packed, err := base64.RawURLEncoding.DecodeString(encoded)
	for i := 0; err == nil && known && i < len(f) && len(packed) > 0; i++ {
		var length int
		f[i], length = binary.Uvarint(packed)
		known, packed = length > 0, packed[max(length, 0):]
	}
	if err != nil || !known {
		return Features{}, fmt.Errorf("the CPU features %.40q are of a format that this release cannot read; upgrade Kiln", text)
	}
	return f, nil
}

// Count is a cheap test: a host with fewer than a snapshot lacks some. It is zero for no text.
func Count(text string) (count int) {
	f, _ := Parse(text)
	for _, value := range f {
		count += bits.OnesCount64(value)
	}
	return count
}

// Lacking names what a guest was given and a host has not. Either text may be empty, for features
// that are not known, and then nothing is lacking.
func Lacking(given, host string) string {
	if given == host || given == "" || host == "" {
		return ""
	}
	needs, err := Parse(given)
	if err != nil {
		return err.Error()
	}
	has, _ := Parse(host)
	return needs.Without(has)
}

// Without names the features of f that other lacks. It is empty if there are none.
func (f Features) Without(other Features) string {
	var lacking []string
	for i := range f {
		var set []string
		for rest := f[i] &^ other[i]; rest != 0; rest &= rest - 1 {
			if bit := bits.TrailingZeros64(rest); i == msrs && bit < len(savedMSRs) {
				set = append(set, fmt.Sprintf("%#x", savedMSRs[bit]))
			} else {
				set = append(set, fmt.Sprint(bit))
			}
		}
		switch list := strings.Join(set, " "); {
		case set == nil:
		case i == addressBits:
			lacking = append(lacking, fmt.Sprintf("addresses of %d bits", bits.Len64(f[i])))
		case i == immunities:
			lacking = append(lacking, fmt.Sprintf("MSR %#x bit %s", archCapabilities, list))
		case i == msrs:
			lacking = append(lacking, "MSR "+list)
		default:
			w := words[i-firstWord]
			lacking = append(lacking, fmt.Sprintf("CPUID %#x.%d %s bit %s", w.leaf, w.subleaf, strings.ToUpper(w.name), list))
		}
	}
	return strings.Join(lacking, "; ")
}

// Common returns the features that both have.
func (f Features) Common(other Features) Features {
	for i := range f {
		f[i] &= other[i]
	}
	return f
}
