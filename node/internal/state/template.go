package state

import (
	"github.com/kilnvm/kiln/api"
)

// A Template names a snapshot, whose id is its BuildID.
type Template struct {
	api.Template
	Tenant string `json:"tenant"`
	// Env, User and Workdir are the image's settings for commands.
	Env     map[string]string `json:"env,omitempty"`
	User    string            `json:"user,omitempty"`
	Workdir string            `json:"workdir,omitempty"`

	ReadyTimeoutSeconds int64 `json:"ready_timeout_seconds,omitempty"`
	// Egress is the policy of the build, and of each later bake. Nil means the default.
	Egress *api.EgressPolicy `json:"egress,omitempty"`
	// FromCheckpoint marks a template that no recipe can bake again.
	FromCheckpoint bool `json:"from_checkpoint,omitempty"`
}

// Template returns nil if there is none of that name.
func (db *DB) Template(tenant, name string) (*Template, error) {
	return get[Template](db, templatesBucket, tenant+"/"+name)
}

// Templates lists every tenant's templates, by tenant and name.
func (db *DB) Templates() ([]*Template, error) { return all[Template](db, templatesBucket) }

// PutTemplate adds or replaces a template.
func (db *DB) PutTemplate(t *Template) error { return db.put(templatesBucket, t.Tenant+"/"+t.Name, t) }

// DeleteTemplate removes a template.
func (db *DB) DeleteTemplate(t *Template) error {
	return db.delete(templatesBucket, t.Tenant+"/"+t.Name)
}

// A StoredBuild is a template's snapshot that the store may hold. The record is
// written before the upload starts and outlives the template, so that whatever
// reached the store is removed from it in the end.
type StoredBuild struct {
	Tenant string `json:"tenant"`
	ID     string `json:"id"`
}

// StoredBuilds lists them.
func (db *DB) StoredBuilds() ([]*StoredBuild, error) { return all[StoredBuild](db, buildsBucket) }

// PutStoredBuild adds one.
func (db *DB) PutStoredBuild(b StoredBuild) error { return db.put(buildsBucket, b.Tenant+"/"+b.ID, b) }

// DeleteStoredBuild removes one.
func (db *DB) DeleteStoredBuild(b StoredBuild) error {
	return db.delete(buildsBucket, b.Tenant+"/"+b.ID)
}
