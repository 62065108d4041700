package api

import "time"

// TenantHeader names the tenant as which an operator's request acts.
const TenantHeader = "Kiln-Tenant"

// DefaultTenant exists from a node's first start. Operators' keys and published
// templates are its own.
const DefaultTenant = "default"

// TenantState is whether a tenant may use the node.
type TenantState string

// The states of a tenant.
const (
	TenantActive    TenantState = "active"
	TenantSuspended TenantState = "suspended" // its keys are refused and its sandboxes kept paused
	TenantDeleting  TenantState = "deleting"  // it is gone once the store is rid of it
)

// Tenant is the owner of keys, sandboxes, templates and secrets.
type Tenant struct {
	Name      string      `json:"name"`
	State     TenantState `json:"state" doc:"active, suspended or deleting."`
	Quota     Quota       `json:"quota"`
	Used      Holdings    `json:"used"`
	CreatedAt time.Time   `json:"created_at"`
	Delay     string      `json:"delay,omitempty" doc:"Why its deletion has not finished yet."`

	SleepAfterSeconds int64 `json:"sleep_after_seconds,omitempty" doc:"How long its sandboxes are quiet before they sleep, unless they say otherwise. -1 means never, and zero only when their host is short of memory."`
	RetentionSeconds  int64 `json:"retention_seconds,omitempty" doc:"How long its paused and failed sandboxes are kept, unless they have a retention of their own. -1 means for ever, and zero leaves it to the node."`
}

// Holdings is what a tenant has at one time: on its node, or in all of a fleet.
type Holdings struct {
	Running     int64 `json:"running,omitempty" minimum:"0" doc:"Running sandboxes."`
	CPUs        int64 `json:"cpus,omitempty" minimum:"0" doc:"Of running sandboxes and builds."`
	MemoryBytes int64 `json:"memory_bytes,omitempty" minimum:"0" doc:"Of running sandboxes and builds."`
	DiskBytes   int64 `json:"disk_bytes,omitempty" minimum:"0" doc:"What the disks of running and failed sandboxes hold. Past this quota, those that grow are held."`
	StoredBytes int64 `json:"stored_bytes,omitempty" minimum:"0" doc:"Of pauses, checkpoints, templates and volumes, before sharing and compression."`
	Builds      int64 `json:"builds,omitempty" minimum:"0" doc:"Templates being baked."`
}

// Quota bounds a tenant. A field that is zero sets no bound.
type Quota struct {
	Holdings
	Volumes           int64 `json:"volumes,omitempty" minimum:"0" doc:"How many it may have. What they hold counts as stored bytes."`
	RequestsPerMinute int64 `json:"requests_per_minute,omitempty" minimum:"0" doc:"Over all of its keys. A minute's worth may come at once."`
}

// TenantList lists tenants by name.
type TenantList struct {
	Tenants []Tenant `json:"tenants"`
}

// CreateTenantRequest makes a tenant with no keys.
type CreateTenantRequest struct {
	Name  string `json:"name"`
	Quota Quota  `json:"quota,omitzero" required:"false"`

	SleepAfterSeconds int64 `json:"sleep_after_seconds,omitempty" minimum:"-1" maximum:"315360000" doc:"For its sandboxes that have no such setting. -1 means never, and zero only when their host is short of memory."`
	RetentionSeconds  int64 `json:"retention_seconds,omitempty" minimum:"-1" maximum:"3153600000" doc:"For its sandboxes that have none of their own. -1 means for ever, and zero leaves it to the node."`
}

// UpdateTenantRequest changes the fields that it sets.
type UpdateTenantRequest struct {
	Suspended *bool  `json:"suspended,omitempty"`
	Quota     *Quota `json:"quota,omitempty" doc:"Replaces the whole quota. What the tenant already holds is not taken away."`

	SleepAfterSeconds *int64 `json:"sleep_after_seconds,omitempty" minimum:"-1" maximum:"315360000" doc:"It also holds for sandboxes that already run. -1 means never, and zero only when their host is short of memory."`
	RetentionSeconds  *int64 `json:"retention_seconds,omitempty" minimum:"-1" maximum:"3153600000" doc:"It also holds for sandboxes that are already paused or failed. -1 means for ever, and zero leaves it to the node."`
}

// Scope is what a key may do.
type Scope string

// The scopes, from the narrowest.
const (
	ScopeReadOnly Scope = "read-only" // see one tenant's records, but no token and nothing inside a sandbox
	ScopeTenant   Scope = "tenant"    // anything within one tenant
	ScopeOperator Scope = "operator"  // anything
)

// Key is an API key.
type Key struct {
	ID        string     `json:"id"`
	Name      string     `json:"name,omitempty"`
	Tenant    string     `json:"tenant"`
	Scope     Scope      `json:"scope" doc:"operator, tenant or read-only."`
	CreatedAt time.Time  `json:"created_at"`
	CreatedBy string     `json:"created_by,omitempty" doc:"The id of the key that made it."`
	ExpiresAt time.Time  `json:"expires_at,omitzero" doc:"Only a key of a sign-on expires."`
	Principal *Principal `json:"principal,omitempty" doc:"Who has signed on."`
	Secret    string     `json:"secret,omitempty" doc:"The key itself. Only the answer that makes it has this."`
}

// KeyList lists keys, oldest first.
type KeyList struct {
	Keys []Key `json:"keys"`
}

// CreateKeyRequest makes a key of the tenant as which the caller acts.
type CreateKeyRequest struct {
	Name  string `json:"name,omitempty" maxLength:"128" doc:"A note of what it is for."`
	Scope Scope  `json:"scope,omitempty" enum:"operator,tenant,read-only" doc:"The default is tenant."`
}
