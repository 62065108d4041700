package kv

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kilnvm/kiln/internal/store"
)

const (
	format     = 1
	firstLine  = "kiln journal %d\n"
	headPrefix = 48 // bytes, which reach past the first line and the seal's random nonce
)

// An entry is one change.
type entry struct {
	position
	After   string  `json:"after"` // the ID of the one before
	Changes records `json:"changes"`
}

func (e entry) follows(p position) bool { return e.Number == p.Number+1 && e.After == p.ID }

// A head's entries are in order, and include all that come after its base.
type head struct {
	position
	Base    string  `json:"base,omitempty"`
	Entries []entry `json:"entries"`
	// Recent has the IDs of the last maxRecent entries, by which a writer whose reply was
	// lost finds its own, even if a base has taken that in since.
	Recent []string `json:"recent"`

	version store.Version
	size    int
}

type base struct {
	position
	Records records `json:"records"`
}

// A head that grows past either bound gets a new base. It keeps a quarter of each, so that
// a node which is only a little behind need not read that base.
const maxEntries, maxHeadSize = 64, 256 << 10

const maxRecent = 256

func (m *Map) object(name string) string { return "fleet/" + m.Name + "/" + name }

func (m *Map) seal(name string, value any) ([]byte, error) {
	content, err := json.Marshal(value)
	line := fmt.Appendf(nil, firstLine, format)
	return m.Key.Seal(slices.Clone(line), m.object(name), line, content), err
}

func (m *Map) unseal(name string, sealed []byte, value any) error {
	end, has := bytes.IndexByte(sealed, '\n')+1, 0
	_, _ = fmt.Sscanf(string(sealed[:end]), firstLine, &has)
	if has > format {
		return fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", m.object(name), has, format)
	}
	content, err := m.Key.Open(m.object(name), sealed[:end], sealed[end:])
	if err != nil {
		return fmt.Errorf("%s is damaged, or no node of this fleet wrote it; delete %s, and the nodes write it anew from their copies", m.object(name), m.object("head"))
	}
	return json.Unmarshal(content, value)
}

// readHead returns an empty head if the store has none.
func (m *Map) readHead(ctx context.Context) (h head, start string, err error) {
	content, version, err := m.Store.Get(ctx, m.object("head"))
	if errors.Is(err, store.ErrNotFound) {
		return h, "", nil
	}
	if err == nil {
		err = m.unseal("head", content, &h)
	}
	h.version, h.size = version, len(content)
	return h, string(content[:min(len(content), headPrefix)]), err
}

func (m *Map) writeHead(ctx context.Context, h head) error {
	content, err := m.seal("head", h)
	if err == nil {
		_, err = m.Store.PutIf(ctx, m.object("head"), content, h.version)
	}
	return err
}

// readAll returns the records as they are at h.
func (m *Map) readAll(ctx context.Context, h head) (records, error) {
	b := base{Records: records{}}
	if h.Base != "" {
		content, _, err := m.Store.Get(ctx, m.object(h.Base))
		if err == nil {
			err = m.unseal(h.Base, content, &b)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, e := range h.Entries {
		if e.Number > b.Number {
			maps.Copy(b.Records, e.Changes)
		}
	}
	return b.Records, nil
}

// baseName sorts by the position.
func baseName(number uint64) string { return fmt.Sprintf("base-%020d", number) }

// writeBase stores the node's records.
func (m *Map) writeBase(ctx context.Context) (name string, at position, err error) {
	m.mu.Lock()
	b := base{m.at, maps.Clone(m.records)}
	m.mu.Unlock()
	name = baseName(b.Number) + "-" + rand.Text()
	content, err := m.seal(name, b)
	if err == nil {
		err = m.Store.Put(ctx, m.object(name), content)
	}
	return name, b.position, err
}

// dropBases removes those from before a position that the head has reached. One that it
// misses goes the next time.
func (m *Map) dropBases(ctx context.Context, before position) {
	objects, _ := m.Store.List(ctx, m.object("base-"))
	for _, object := range objects {
		if object.Key < m.object(baseName(before.Number)) {
			_ = m.Store.Delete(ctx, object.Key)
		}
	}
}

func newest(entries []entry) []entry {
	size := 0
	for i, e := range slices.Backward(entries) {
		for name, content := range e.Changes {
			size += len(name) + len(content)
		}
		if len(entries)-i > maxEntries/4 || size > maxHeadSize/4 {
			return entries[i+1:]
		}
	}
	return entries
}
