package volume

import (
	"context"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// copies is the node's notes of volumes. By them it keeps their contents over a restart, meters those
// that it has made, and finds whatever a failure has left in the store.
type copies struct {
	Config
	// working is held for a volume's id from a note until its work is done, and for a sweep.
	working keylock.Set

	mu   sync.Mutex
	byID map[string]state.VolumeCopy
	// unsure has the ids of those whose records may not be as the node last knew them, by its own doing.
	unsure map[string]bool
	// metered is how much the node has made of each subject. A name may stand for a deleted volume too.
	metered map[state.Subject]int64
}

func subjectOf(v state.Volume) state.Subject { return state.Subject{Tenant: v.Tenant, Volume: v.Name} }

func openCopies(config Config) (*copies, error) {
	cs := &copies{Config: config, byID: map[string]state.VolumeCopy{}, unsure: map[string]bool{}, metered: map[state.Subject]int64{}}
	saved, err := config.DB.VolumeCopies()
	for _, c := range saved {
		cs.byID[c.ID], cs.unsure[c.ID] = *c, true
		cs.count(subjectOf(c.Volume), cs.bytesOf(*c))
		cs.markStored(*c)
	}
	return cs, err
}

func (cs *copies) bytesOf(c state.VolumeCopy) int64 {
	if c.Content.Node != cs.DB.NodeID {
		return 0
	}
	return c.Content.Bytes
}

func (cs *copies) count(subject state.Subject, more int64) {
	if cs.metered[subject] += more; more != 0 {
		cs.Tenants.CountStored(subject, cs.metered[subject])
	}
	if cs.metered[subject] == 0 {
		delete(cs.metered, subject)
	}
}

// markStored lets the cache evict a content that the store has.
func (cs *copies) markStored(c state.VolumeCopy) {
	if c.Content.Uploaded && !c.Unstored {
		cs.Snapshots.MarkStored(c.Tenant, c.Content.ID)
	}
}

// update changes the note of a volume, making it if need be. One with no ID is removed.
func (cs *copies) update(v state.Volume, change func(*state.VolumeCopy), events ...api.Event) error {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	old, had := cs.byID[v.ID]
	next := old
	if next.Contents = slices.Clone(old.Contents); !had {
		next.Volume, next.Content = v, state.Content{}
	}
	change(&next)
	next.Writer, next.Served = "", false
	saved, subject, more := &next, subjectOf(v), cs.bytesOf(next)-cs.bytesOf(old)
	if next.ID == "" {
		saved = nil
	}
	if err := cs.DB.SaveVolumeCopy(v.ID, saved, subject, state.Level{StoredBytes: cs.metered[subject] + more}, events...); err != nil {
		return err
	}
	if cs.byID[v.ID] = next; saved == nil {
		delete(cs.byID, v.ID)
	}
	cs.count(subject, more)
	cs.markStored(next)
	for _, e := range events {
		cs.Log.Info(e.Type, "volume", e.Volume, "tenant", v.Tenant)
		cs.Happened(e.Type)
	}
	return nil
}

func (cs *copies) get(id string) (c state.VolumeCopy, has bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c, has = cs.byID[id]
	return c, has
}

func (cs *copies) setUnsure(id string, is bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.unsure[id] = is; !is {
		delete(cs.unsure, id)
	}
}

func addContents(c *state.VolumeCopy, ids ...string) {
	for _, id := range ids {
		if id != "" && !slices.Contains(c.Contents, id) {
			c.Contents = append(c.Contents, id)
		}
	}
}

// note comes before a change of a volume's record, and before the making of a content, if any. The
// sweep sees to the volume after done, unless Service.keepOnly or Service.forget has.
func (cs *copies) note(v state.Volume, content string) (done func(), err error) {
	done, err = cs.working.Lock(context.Background(), v.ID)
	if err != nil {
		return nil, err
	}
	cs.setUnsure(v.ID, true)
	if err := cs.update(v, func(c *state.VolumeCopy) { addContents(c, v.Content.ID, content) }); err != nil {
		done()
		return nil, err
	}
	return done, nil
}

// use notes a volume's content, which may now be fetched. It returns the others that the node may have.
func (cs *copies) use(v state.Volume) (others []string, err error) {
	c, _ := cs.get(v.ID)
	if c.Content.ID != v.Content.ID {
		err = cs.update(v, func(c *state.VolumeCopy) {
			c.Content = v.Content
			addContents(c, v.Content.ID)
		})
	}
	return slices.DeleteFunc(slices.Clone(c.Contents), func(id string) bool { return id == v.Content.ID }), err
}

// Contents lists the snapshots that the node is to keep for volumes.
func (s *Service) Contents() (ids []string) {
	s.copies.mu.Lock()
	defer s.copies.mu.Unlock()
	for _, c := range s.copies.byID {
		ids = append(ids, c.Contents...)
	}
	return ids
}
