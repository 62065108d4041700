package templates

import (
	"maps"
	"slices"

	"github.com/kilnvm/kiln/node/internal/state"
)

// index is the records in memory. A record in it is never written to, only replaced.
type index struct {
	builds map[string]*state.Build // by id
	bakes  map[string]*state.Build // by the id of each of their bakes
	tags   map[tagKey]*state.Build
	names  map[state.Subject][]*state.Build
}

type tagKey struct{ tenant, name, tag string }

func newIndex() index {
	return index{
		builds: map[string]*state.Build{}, bakes: map[string]*state.Build{},
		tags: map[tagKey]*state.Build{}, names: map[state.Subject][]*state.Build{},
	}
}

func (x index) add(t *state.Build) {
	x.builds[t.BuildID] = t
	x.names[subjectOf(t)] = append(x.names[subjectOf(t)], t)
	for _, b := range t.Bakes {
		x.bakes[b.ID] = t
	}
	for _, tag := range t.Tags {
		x.tags[tagKey{t.Tenant, t.Name, tag}] = t
	}
}

func (x index) remove(t *state.Build) {
	delete(x.builds, t.BuildID)
	subject := subjectOf(t)
	if x.names[subject] = slices.DeleteFunc(x.names[subject], func(other *state.Build) bool { return other == t }); len(x.names[subject]) == 0 {
		delete(x.names, subject)
	}
	for _, b := range t.Bakes {
		delete(x.bakes, b.ID)
	}
	for _, tag := range t.Tags {
		delete(x.tags, tagKey{t.Tenant, t.Name, tag})
	}
}

// A change saves some builds of one tenant and name, and drops others.
type change struct {
	save, drop []*state.Build
	// bounded holds it to the tenant's quota.
	bounded bool
}

// edit makes the change that plan returns, if any. plan runs with c.changing held, and in a
// fleet may run more than once.
func (c *Catalog) edit(plan func() (change, error)) error {
	if c.Fleet != nil {
		return c.editInFleet(plan)
	}
	c.changing.Lock()
	defer c.changing.Unlock()
	ch, err := plan()
	if err != nil || ch.isEmpty() {
		return err
	}
	return c.commit(ch)
}

func (ch change) isEmpty() bool { return len(ch.save)+len(ch.drop) == 0 }

func (ch change) subject() state.Subject { return subjectOf(slices.Concat(ch.save, ch.drop)[0]) }

// replaced returns the builds that ch touches, as they are before it.
func (x index) replaced(ch change) (old []*state.Build) {
	for _, t := range slices.Concat(ch.save, ch.drop) {
		if was := x.builds[t.BuildID]; was != nil {
			old = append(old, was)
		}
	}
	return old
}

// admitChange holds a bounded change to the quota. recharge undoes it.
func (c *Catalog) admitChange(ch change) error {
	if !ch.bounded {
		return nil
	}
	return c.Tenants.AdmitStored(ch.subject(), quotaBytes(c.index.names[ch.subject()]...)-quotaBytes(c.index.replaced(ch)...)+quotaBytes(ch.save...))
}

// commit makes all of a change or none of it, and then removes the snapshots that no
// build has any more. The caller holds c.changing.
func (c *Catalog) commit(ch change) error {
	subject, old := ch.subject(), c.index.replaced(ch)
	metered := c.metered(subject)
	if err := c.admitChange(ch); err != nil {
		return err
	}
	defer c.updateQuota(subject)
	if err := c.DB.SaveBuilds(ch.save, ch.drop); err != nil {
		return err
	}
	c.mu.Lock()
	for _, t := range old {
		c.index.remove(t)
	}
	for _, t := range ch.save {
		c.index.add(t)
		c.markStored(t)
	}
	c.mu.Unlock()

	c.untidy.Store(true)
	c.meter(subject, metered)
	for _, t := range ch.drop {
		c.baking.cancel(func(key jobKey) bool { return key.build == t.BuildID })
	}
	for _, t := range old {
		for _, b := range t.Bakes {
			if c.index.bakes[b.ID] == nil {
				c.Snapshots.Remove(b.ID)
			}
		}
	}
	return nil
}

// edited returns a copy of t whose tags, bakes and use may be changed.
func edited(t *state.Build) *state.Build {
	next := *t
	next.Tags, next.Bakes, next.Used = slices.Clone(t.Tags), slices.Clone(t.Bakes), maps.Clone(t.Used)
	return &next
}

// all returns every build, in no order.
func (c *Catalog) all() []*state.Build {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.index.builds))
}
