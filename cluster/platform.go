package cluster

import (
	"crypto/sha256"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
)

// restorable is a hint at an api.Restorable, of a size for gossip. It never says no in error,
// unless a node restores more formats than it has room for.
type restorable struct {
	// marks has one for the CPU's model, its vendor, and each other kernel and format.
	marks string
	// features counts the CPU's. It is zero if they are not known.
	features int64
}

const markSize, maxMarks = 2, 12

func markOfText(text string) string {
	sum := sha256.Sum256([]byte(text))
	return string(sum[:markSize])
}

func newRestorable(r api.Restorable) restorable {
	if r.CPU == "" {
		return restorable{}
	}
	hint := restorable{features: int64(cpu.Count(r.CPUFeatures))}
	texts := slices.Concat([]string{r.CPU, cpu.Vendor(r.CPU)}, r.HostKernels, r.Formats)
	for _, text := range texts[:min(len(texts), maxMarks)] {
		hint.marks += markOfText(text)
	}
	return hint
}

func (r restorable) has(mark string) bool {
	for rest := r.marks; len(rest) >= markSize; rest = rest[markSize:] {
		if rest[:markSize] == mark {
			return true
		}
	}
	return false
}

// A need is a snapshot's platform, made ready to be held against many members.
type need struct {
	short                   api.Platform
	format, hostKernel, cpu string // marks
	features                int64
}

func needOf(saved api.Platform) need {
	n := need{short: shorten(saved), format: markOfText(saved.Format), hostKernel: markOfText(saved.HostKernel), features: int64(cpu.Count(saved.CPUFeatures))}
	// Of one with a template and no features, only that template tells what it needs.
	if saved.CPUTemplate == "" || saved.CPUFeatures != "" {
		n.cpu = markOfText(saved.CPU)
	}
	return n
}

// Fits reports whether the member seems able to resume memory that was saved on a platform.
// Only the member itself can tell whether it has each feature of the CPU.
func (m Member) Fits(saved api.Platform) bool { return m.fits(needOf(saved)) }

func (m *Member) fits(n need) bool {
	saved, own, also := n.short, m.Platform, m.restorable
	return saved.VMM == own.VMM && saved.Network == own.Network &&
		(saved.Format == own.Format || also.has(n.format)) &&
		(saved.HostKernel == own.HostKernel || also.has(n.hostKernel)) &&
		(saved.CPU == own.CPU && saved.CPUTemplate == own.CPUTemplate || also.has(n.cpu)) &&
		(also.features == 0 || also.features >= n.features)
}
