package api

import (
	"cmp"
	"time"
)

// State is where a sandbox is in its life.
type State string

// The states of a sandbox.
const (
	StateRunning State = "running"
	StatePaused  State = "paused" // on disk, with no process or RAM
	StateFailed  State = "failed" // its VM is gone; its disk and checkpoints are not
	// StateUnavailable is that of a sandbox whose node the fleet has lost touch with, and
	// which the store does not have whole.
	StateUnavailable State = "unavailable"
)

// How a sandbox's VM was started.
const (
	StartedFromPool     = "pool"
	StartedFromSnapshot = "snapshot"
	StartedFromBoot     = "boot"
)

// Durability says what a snapshot would survive.
type Durability string

// The durabilities.
const (
	DurabilityLocal  Durability = "local"  // a power cut
	DurabilityStored Durability = "stored" // also the loss of its host
)

// What happens when a sandbox's timeout passes.
const (
	OnTimeoutDelete = "delete"
	OnTimeoutPause  = "pause"
	// OnTimeoutPauseDisk pauses without the memory.
	OnTimeoutPauseDisk = "pause-disk"
)

// KeepForever is the RetentionSeconds that keeps a sandbox until it is deleted,
// whatever its tenant or its node is set to.
const KeepForever = -1

// NeverSleep is the SleepAfterSeconds that keeps a sandbox awake, whatever its tenant is set to
// and however short of memory its host is.
const NeverSleep = -1

// DefaultTimerSlackSeconds is how late a sleeper's timers may be, unless it says otherwise.
const DefaultTimerSlackSeconds = 30

// Sandbox is one microVM's life.
type Sandbox struct {
	ID         string            `json:"id"`
	Tenant     string            `json:"tenant"`
	Node       string            `json:"node"`
	State      State             `json:"state" doc:"running, paused or failed; in a fleet also unavailable."`
	Asleep     bool              `json:"asleep,omitempty" doc:"It is running, and has given its memory back until something reaches it or a timer is due."`
	Template   string            `json:"template"`
	BuildID    string            `json:"build_id"`
	BakeID     string            `json:"bake_id,omitempty" doc:"The snapshot of that build which it came from. Each size and platform has its own."`
	Parent     string            `json:"parent,omitempty" doc:"The sandbox that this one was forked from, or whose checkpoint it started from."`
	Revision   string            `json:"revision,omitempty" doc:"Stands for all that an update can set: its labels, size, life cycle and access."`
	Labels     map[string]string `json:"labels,omitempty"`
	NodeLabels map[string]string `json:"node_labels,omitempty" doc:"The labels that it was placed by. It moves only to nodes that have them."`
	Size
	Maximum
	Lifecycle
	Access
	Volumes     []Mount         `json:"volumes,omitempty"`
	Secrets     []SecretBinding `json:"secrets,omitempty"`
	Platform    Platform        `json:"platform"`
	StartedFrom string          `json:"started_from" doc:"How its VM last started: pool, snapshot or boot."`
	CreatedAt   time.Time       `json:"created_at"`
	ExpiresAt   time.Time       `json:"expires_at,omitzero" doc:"When a running sandbox times out, or when any other is deleted if it has a retention."`
	PausedAt    time.Time       `json:"paused_at,omitzero"`
	DiskOnly    bool            `json:"disk_only,omitempty" doc:"It was paused without its memory."`
	Durability  Durability      `json:"durability,omitempty" doc:"Of a paused sandbox: local or stored."`
	Failure     *Failure        `json:"failure,omitempty"`
	Pressure    *Pressure       `json:"pressure,omitempty" doc:"What the node is doing to it for lack of room."`
	Fetching    *Fetching       `json:"fetching,omitempty" doc:"Set while its memory or disks are still arriving on its node. Once that is over, it runs without the store."`
	Recovered   *Recovery       `json:"recovered,omitempty" doc:"The latest time that it came back from a checkpoint by itself."`

	SleepProblem              string `json:"sleep_problem,omitempty" doc:"Why it does not sleep, or does not wake."`
	EffectiveRetentionSeconds int64  `json:"effective_retention_seconds,omitempty" doc:"Its own retention, or else its tenant's, or else its node's. Zero means that it is kept until it is deleted."`

	// Phases is the Server-Timing header of the create, pause or resume that returned this value.
	Phases string `json:"-"`
}

// Size is what a sandbox gets.
type Size struct {
	CPUs        int   `json:"cpus,omitempty" minimum:"0" maximum:"32"`
	MemoryBytes int64 `json:"memory_bytes,omitempty" minimum:"0"`
	DiskBytes   int64 `json:"disk_bytes,omitempty" minimum:"0" doc:"Room for what the sandbox writes; the image is extra."`
}

// AtLeast returns the larger of two sizes in each respect.
func (s Size) AtLeast(other Size) Size {
	return Size{CPUs: max(s.CPUs, other.CPUs), MemoryBytes: max(s.MemoryBytes, other.MemoryBytes), DiskBytes: max(s.DiskBytes, other.DiskBytes)}
}

// Over returns s, with its zero fields taken from under.
func (s Size) Over(under Size) Size {
	return Size{CPUs: cmp.Or(s.CPUs, under.CPUs), MemoryBytes: cmp.Or(s.MemoryBytes, under.MemoryBytes), DiskBytes: cmp.Or(s.DiskBytes, under.DiskBytes)}
}

// Maximum is how far a sandbox can grow without a boot. Its disk has no such bound.
type Maximum struct {
	MaxCPUs        int   `json:"max_cpus,omitempty" minimum:"0" maximum:"32"`
	MaxMemoryBytes int64 `json:"max_memory_bytes,omitempty" minimum:"0"`
}

// Lifecycle is what the node does to a sandbox unasked.
type Lifecycle struct {
	TimeoutSeconds            int64  `json:"timeout_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"How long it may run after each create or resume. Zero means for ever."`
	OnTimeout                 string `json:"on_timeout,omitempty" enum:"delete,pause,pause-disk" doc:"The default is delete."`
	IdleSeconds               int64  `json:"idle_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"Pause after this long with no process or file call and no traffic to its ports. Zero means never."`
	AutoResume                bool   `json:"auto_resume,omitempty" doc:"Such a call or traffic resumes it."`
	CheckpointIntervalSeconds int64  `json:"checkpoint_interval_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"Take rolling checkpoints while it runs. Zero means none."`
	RetentionSeconds          int64  `json:"retention_seconds,omitempty" minimum:"-1" maximum:"3153600000" doc:"Delete it once it has been paused or failed for this long. -1 means never. Zero leaves it to the tenant's setting, and then the node's, which by default keep it."`
	SleepAfterSeconds         int64  `json:"sleep_after_seconds,omitempty" minimum:"-1" maximum:"315360000" doc:"Sleep once it has been quiet for this long, with every connection kept. -1 means never. Zero leaves it to the tenant's setting, and with none it sleeps only when its host is short of memory."`
	TimerSlackSeconds         *int64 `json:"timer_slack_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"How late its own timers may be because it sleeps. The default is 30, and with zero they are exact."`
	Recover                   bool   `json:"recover,omitempty" doc:"In a fleet: if its node dies, go on from its last stored checkpoint on another. It stands still while its node cannot reach the store. The checkpoint interval is then 60 by default."`
}

// Fetching is what a sandbox that started lazily still lacks.
type Fetching struct {
	RemainingBytes int64  `json:"remaining_bytes"`
	Problem        string `json:"problem,omitempty" doc:"Why they do not arrive. A guest that needs one of them waits."`
}

// Pressure is what a node does to a sandbox while room is short. It ends by itself.
type Pressure struct {
	Action PressureAction `json:"action" doc:"slowed or held, in a running sandbox; or paused."`
	Cause  PressureCause  `json:"cause" doc:"disk or memory, which the host is short of; or disk_quota, the tenant's."`
	Since  time.Time      `json:"since"`
}

// PressureAction says how hard a sandbox is restrained.
type PressureAction string

// The actions.
const (
	PressureSlowed PressureAction = "slowed" // its disks have a lower limit
	PressureHeld   PressureAction = "held"   // its CPUs are stopped
	PressurePaused PressureAction = "paused"
)

// PressureCause says what is short.
type PressureCause string

// The causes.
const (
	PressureDisk      PressureCause = "disk"
	PressureDiskQuota PressureCause = "disk_quota"
	PressureMemory    PressureCause = "memory"
)

// Recovery says how a sandbox came back. What it did after the checkpoint was lost.
type Recovery struct {
	At           time.Time `json:"at"`
	FromNode     string    `json:"from_node"`
	Checkpoint   string    `json:"checkpoint"`
	CheckpointAt time.Time `json:"checkpoint_at"`
	Count        int       `json:"count" doc:"How often it has come back."`
}

// Access is a sandbox's dealings with the world. A request that leaves a field out
// keeps what the sandbox has, inherits, or gets by default.
type Access struct {
	Egress  *EgressPolicy `json:"egress,omitempty"`
	Ingress *Ingress      `json:"ingress,omitempty"`
	Limits  *Limits       `json:"limits,omitempty"`
	Proxy   *Proxy        `json:"proxy,omitempty"`
	// An empty list removes the rules.
	HeaderRules []HeaderRule `json:"header_rules,omitzero" required:"false" maxItems:"32" doc:"Headers that the node sets on HTTPS requests of the sandbox. A list replaces all the rules."`

	// What the node gets for a sandbox by these never enters the guest.
	Tokens      []IdentityToken `json:"tokens,omitzero" required:"false" maxItems:"16" doc:"Tokens for header rules to name. A list replaces all of them."`
	TokenLabels []string        `json:"token_labels,omitzero" required:"false" maxItems:"8" doc:"The keys of the labels that each of its tokens names."`
	AWS         *AWSAccess      `json:"aws,omitempty"`
	Google      *GoogleAccess   `json:"google,omitempty"`
	Vault       *VaultAccess    `json:"vault,omitempty"`
}

// Platform is what the memory of a snapshot depends on.
type Platform struct {
	VMM         string `json:"vmm" doc:"firecracker or qemu."`
	Version     string `json:"version"`
	Format      string `json:"format" doc:"The VMM's snapshot format."`
	CPU         string `json:"cpu,omitempty"`
	CPUTemplate string `json:"cpu_template,omitempty"`
	CPUFeatures string `json:"cpu_features,omitempty" doc:"The features and MSRs that the guest was given, in a form of Kiln's own. A host must have them all."`
	HostKernel  string `json:"host_kernel,omitempty"`
	Network     string `json:"network" doc:"tap, or user where the node cannot make namespaces."`
}

// Restorable is what a node on Firecracker restores beside the snapshots of its own platform.
type Restorable struct {
	CPU         string   `json:"cpu" doc:"The host's model, which a template leaves out of the platform."`
	CPUFeatures string   `json:"cpu_features" doc:"What the host can give a guest, with no template."`
	Formats     []string `json:"formats,omitempty" doc:"Those of its other releases of Firecracker."`
	HostKernels []string `json:"host_kernels,omitempty" doc:"The earlier series whose sentinels it has restored."`
}

// Failure says why a sandbox's VM is gone.
type Failure struct {
	At      time.Time `json:"at"`
	Reason  string    `json:"reason"`
	Console string    `json:"console,omitempty" doc:"The last lines of its console."`
}

// CreateRequest makes a sandbox from a template or from a checkpoint.
type CreateRequest struct {
	Template   string            `json:"template,omitempty" doc:"NAME, NAME:TAG or a build id. The default is base."`
	Checkpoint *CheckpointRef    `json:"checkpoint,omitempty"`
	Labels     map[string]string `json:"labels,omitempty" maxProperties:"64"`
	Env        map[string]string `json:"env,omitempty" maxProperties:"1024" doc:"Variables for every command, over the image's."`
	Boot       bool              `json:"boot,omitempty" doc:"Boot from the disk instead of restoring the memory. The template's start command runs anew."`
	NoPool     bool              `json:"no_pool,omitempty" doc:"Restore the snapshot even if a warm pool has a guest."`
	Secrets    []SecretBinding   `json:"secrets,omitempty" maxItems:"64"`
	Volumes    []Mount           `json:"volumes,omitempty" maxItems:"16"`
	NoWait     bool              `json:"no_wait,omitempty" doc:"If the template must first be baked for this size, platform or tenant, start that and answer template_preparing."`
	Placement  Placement         `json:"placement,omitzero" required:"false"`
	// Size is the template's, but for the fields that are set.
	Size
	Lifecycle
	Access

	// IdempotencyKey travels as a header.
	IdempotencyKey string `json:"-"`
	// WaitForRoomSeconds is how long to wait if the node or the quota is full. It travels in the query.
	WaitForRoomSeconds int64 `json:"-"`
}

// UpdateRequest changes the fields that it sets.
type UpdateRequest struct {
	IfRevision string `json:"if_revision,omitempty" maxLength:"64" doc:"Change nothing unless the sandbox still has this revision."`

	// Size is for a running sandbox, or for the next resume of a paused one. A disk cannot shrink.
	Size
	Boot bool `json:"boot,omitempty" doc:"Take the new size by a boot from the disk, giving up the memory and the processes."`
	Access
	Labels                    map[string]string `json:"labels,omitzero" required:"false" maxProperties:"64" doc:"Replaces all labels."`
	TimeoutSeconds            *int64            `json:"timeout_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"Counts from now."`
	OnTimeout                 *string           `json:"on_timeout,omitempty" enum:"delete,pause,pause-disk"`
	IdleSeconds               *int64            `json:"idle_seconds,omitempty" minimum:"0" maximum:"315360000"`
	AutoResume                *bool             `json:"auto_resume,omitempty"`
	CheckpointIntervalSeconds *int64            `json:"checkpoint_interval_seconds,omitempty" minimum:"0" maximum:"315360000"`
	SleepAfterSeconds         *int64            `json:"sleep_after_seconds,omitempty" minimum:"-1" maximum:"315360000" doc:"-1 means never, and zero leaves it to the tenant."`
	TimerSlackSeconds         *int64            `json:"timer_slack_seconds,omitempty" minimum:"0" maximum:"315360000"`
	RetentionSeconds          *int64            `json:"retention_seconds,omitempty" minimum:"-1" maximum:"3153600000" doc:"For a paused or failed sandbox it counts from now. -1 means never, and zero leaves it to the tenant and the node."`
}

// ListOptions selects a page of sandboxes. Its fields are the query parameters
// id_prefix, state, template, label (KEY=VALUE, repeated), limit and page.
type ListOptions struct {
	IDPrefix string
	State    State
	Template string
	Labels   map[string]string // all must match
	Limit    int               // 100 by default, at most 1000
	Page     string            // the NextPage of the page before
}

// SandboxList is a page of sandboxes, oldest first.
type SandboxList struct {
	Sandboxes []Sandbox `json:"sandboxes"`
	NextPage  string    `json:"next_page,omitempty"`
	Cursor    string    `json:"cursor" doc:"Events from here on are those that this page does not reflect."`

	Unanswered []string `json:"unanswered,omitempty" doc:"The nodes of the fleet that did not answer. The page has only what the store knows of their sandboxes."`
}

// PauseRequest saves a sandbox and stops its VM. Pausing a paused sandbox only
// waits for the durability.
type PauseRequest struct {
	DiskOnly bool       `json:"disk_only,omitempty" doc:"Drop the memory, and with it the processes. The sandbox will resume by booting."`
	Wait     Durability `json:"wait,omitempty" enum:"local,stored" doc:"The default is local, and in a fleet stored. A node whose store is in its data folder refuses stored."`
}

// ResumeRequest starts a paused sandbox, or with Boot a failed one. Resuming a
// running sandbox does nothing.
type ResumeRequest struct {
	Boot bool `json:"boot,omitempty" doc:"Boot from the disk, giving up the memory and the processes."`
	// Size is the one that it has, but for the fields that are set.
	Size

	// WaitForRoomSeconds is as for a create.
	WaitForRoomSeconds int64 `json:"-"`
}

// ForkRequest makes copies of a running or paused sandbox: all of them, or none.
// They inherit its variables and its life cycle, and get forks of the volumes that it writes.
type ForkRequest struct {
	Count  int               `json:"count,omitempty" minimum:"0" maximum:"100" doc:"The default is 1."`
	Labels map[string]string `json:"labels,omitempty" maxProperties:"64" doc:"Set over the parent's."`
	Boot   bool              `json:"boot,omitempty" doc:"Boot the copies from the parent's disk."`
	// Size is the parent's, but for the fields that are set.
	Size

	TimeoutSeconds int64 `json:"timeout_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"In place of the parent's."`

	// IdempotencyKey travels as a header.
	IdempotencyKey string `json:"-"`
	// WaitForRoomSeconds is as for a create.
	WaitForRoomSeconds int64 `json:"-"`
}

// ForkResult lists the copies.
type ForkResult struct {
	Sandboxes []Sandbox `json:"sandboxes"`
}

// Checkpoint is a snapshot that is kept while its sandbox goes on, and deleted
// with it.
type Checkpoint struct {
	ID         string     `json:"id"`
	Name       string     `json:"name,omitempty"`
	Rolling    bool       `json:"rolling,omitempty" doc:"The node took it, and will thin it out."`
	CreatedAt  time.Time  `json:"created_at"`
	DiskOnly   bool       `json:"disk_only,omitempty"`
	Durability Durability `json:"durability"`
}

// LatestCheckpoint stands for a sandbox's newest checkpoint.
const LatestCheckpoint = "latest"

// CheckpointRef points at a checkpoint.
type CheckpointRef struct {
	Sandbox    string `json:"sandbox"`
	Checkpoint string `json:"checkpoint" doc:"Its id, its name, or latest."`
}

// CheckpointRequest takes a checkpoint of a running or paused sandbox.
type CheckpointRequest struct {
	Name string     `json:"name,omitempty" doc:"Unique within the sandbox."`
	Wait Durability `json:"wait,omitempty" enum:"local,stored" doc:"The default is local. A node whose store is in its data folder refuses stored."`
}

// CheckpointList lists checkpoints, oldest first.
type CheckpointList struct {
	Checkpoints []Checkpoint `json:"checkpoints"`
}

// RollbackRequest replaces a sandbox, in any state, by one of its checkpoints,
// and leaves it running. Later checkpoints are kept.
type RollbackRequest struct {
	Checkpoint string `json:"checkpoint" doc:"Its id, its name, or latest."`
	Boot       bool   `json:"boot,omitempty" doc:"Boot from the checkpoint's disk."`

	// WaitForRoomSeconds is as for a create.
	WaitForRoomSeconds int64 `json:"-"`
}
