package cluster

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/kilnvm/kiln/api"
)

// A card is all that a node gossips about itself. On the wire it is a format byte and
// then protobuf fields, of which a reader skips those that it does not know. Every
// field has a bound, so that the whole always fits memberlist's 512 bytes.
type card struct {
	run      int64 // tells one start of the node from another
	stamp    int64 // when it was measured, in Unix microseconds; rises within a run
	leaving  int64 // 1 on a node's last card
	peerPort int64
	formats  int64

	version    string
	labels     map[string]string
	platform   api.Platform
	restorable restorable
	secrets    string // fingerprints, end to end

	state     State
	capacity  api.Capacity
	sandboxes int64
	warm      digest
}

// format changes only if a field changes its meaning.
const format = 1

// The fields' numbers. Those of texts and numbers are their places in the lists below.
const (
	fieldNumbers = 1
	fieldLabel   = 2
	fieldDigest  = 3
	firstText    = 4
)

// numbers and texts may only grow, at their ends.
func (c *card) numbers() []*int64 {
	numbers := []*int64{&c.run, &c.stamp, &c.leaving, &c.peerPort, &c.sandboxes}
	for _, r := range []*api.Resource{&c.capacity.CPU, &c.capacity.Memory, &c.capacity.Disk} {
		numbers = append(numbers, &r.Total, &r.Reserved, &r.Used, &r.Admissible)
	}
	return append(numbers, &c.formats, &c.restorable.features)
}

func (c *card) texts() []*string {
	p := &c.platform
	return []*string{(*string)(&c.state), &c.version, &c.secrets, &p.VMM, &p.Version, &p.Format, &p.CPU, &p.CPUTemplate, &p.HostKernel, &p.Network, &c.restorable.marks}
}

// encode gives the room that is left to a digest of warm.
func (c card) encode(warm []string) []byte {
	c.state, c.version, c.platform = State(truncateWithHash(string(c.state), 12)), truncateWithHash(c.version, 40), shorten(c.platform)
	wire := []byte{format}
	add := func(field int, value []byte) {
		if len(value) > 0 {
			wire = protowire.AppendBytes(protowire.AppendTag(wire, protowire.Number(field), protowire.BytesType), value)
		}
	}
	var packed []byte
	for _, n := range c.numbers() {
		packed = protowire.AppendVarint(packed, uint64(min(max(*n, 0), 1<<56-1)))
	}
	add(fieldNumbers, packed)
	for i, text := range c.texts() {
		add(firstText+i, []byte(*text))
	}
	for _, name := range slices.Sorted(maps.Keys(c.labels)) {
		add(fieldLabel, []byte(name+"="+c.labels[name]))
	}
	const tagAndLength = 3
	add(fieldDigest, newDigest(warm, memberlist.MetaMaxSize-len(wire)-tagAndLength))
	return wire
}

var errCard = errors.New("its description is damaged, or of a format that this release cannot read")

func decodeCard(wire []byte) (c card, err error) {
	if len(wire) == 0 || len(wire) > memberlist.MetaMaxSize || wire[0] != format {
		return card{}, errCard
	}
	texts := c.texts()
	for wire = wire[1:]; len(wire) > 0; {
		field, kind, length := protowire.ConsumeField(wire)
		if length < 0 {
			return card{}, errCard
		}
		_, _, tag := protowire.ConsumeTag(wire)
		value, _ := protowire.ConsumeBytes(wire[tag:length])
		switch wire = wire[length:]; {
		case kind != protowire.BytesType:
		case field == fieldNumbers:
			if !unpack(value, c.numbers()) {
				return card{}, errCard
			}
		case field == fieldLabel:
			if c.labels == nil {
				c.labels = map[string]string{}
			}
			name, text, _ := strings.Cut(string(value), "=")
			c.labels[name] = text
		case field == fieldDigest:
			c.warm = slices.Clone(value)
		case int(field)-firstText < len(texts):
			*texts[field-firstText] = string(value)
		}
	}
	if c.peerPort > math.MaxUint16 {
		return card{}, errCard
	}
	return c, nil
}

func unpack(packed []byte, into []*int64) bool {
	for ; len(packed) > 0 && len(into) > 0; into = into[1:] {
		n, length := protowire.ConsumeVarint(packed)
		if length < 0 || n > math.MaxInt64 {
			return false
		}
		*into[0], packed = int64(n), packed[length:]
	}
	return true
}

// shorten bounds each field, and keeps different platforms different, but for the CPU's features.
func shorten(p api.Platform) api.Platform {
	return api.Platform{
		VMM: truncateWithHash(p.VMM, 12), Version: truncateWithHash(p.Version, 12), Format: truncateWithHash(p.Format, 16), CPU: truncateWithHash(p.CPU, 40),
		CPUTemplate: truncateWithHash(p.CPUTemplate, 16), HostKernel: truncateWithHash(p.HostKernel, 28), Network: truncateWithHash(p.Network, 9),
	}
}

// truncateWithHash ends a text that is too long with a hash of the whole.
func truncateWithHash(text string, most int) string {
	if len(text) <= most {
		return text
	}
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%s~%x", strings.ToValidUTF8(text[:most-9], ""), sum[:4])
}

// maxLabels is the room for labels, of which each takes its name, its value and 3 bytes.
const maxLabels = 128

var (
	labelName  = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]*$`)
	labelValue = regexp.MustCompile(`^[A-Za-z0-9._/:-]*$`)
)

func checkLabels(labels map[string]string) error {
	total := 0
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		if !labelName.MatchString(name) || !labelValue.MatchString(labels[name]) {
			return fmt.Errorf("the label %.80q is not allowed; write its name and value with letters, digits and . _ / -", name+"="+labels[name])
		}
		total += len(name) + len(labels[name]) + 3
	}
	if total > maxLabels {
		return fmt.Errorf("the labels take %d bytes, and gossip has room for %d; use fewer or shorter ones", total, maxLabels)
	}
	return nil
}
