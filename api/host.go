package api

import "time"

// Host describes an appliance.
type Host struct {
	Hostname    string     `json:"hostname"`
	Addresses   []string   `json:"addresses,omitempty"`
	BootID      string     `json:"boot_id" doc:"Changes at each boot."`
	BootedAt    time.Time  `json:"booted_at"`
	Running     Slot       `json:"running"`
	Other       Slot       `json:"other"`
	Config      HostConfig `json:"config"`
	NotReady    string     `json:"not_ready,omitempty" doc:"Why the node starts no sandbox now."`
	FailedUnits []string   `json:"failed_units,omitempty" doc:"Of systemd."`

	Encryption *HostEncryption `json:"encryption,omitempty" doc:"Absent if the data disk is not encrypted."`
	Hardware   Hardware        `json:"hardware,omitzero" required:"false"`
	Warnings   []string        `json:"warnings,omitempty" doc:"All that the node warns of, with the config's."`
}

// HostEncryption says what opens an appliance's data disk.
type HostEncryption struct {
	SecureBoot         bool     `json:"secure_boot" doc:"The TPM opens it only under the present settings of Secure Boot."`
	RecoveryRecipients []string `json:"recovery_recipients,omitempty" doc:"The public keys to which its recovery key is sealed."`
}

// HostLock is what a locked appliance tells.
type HostLock struct {
	// SealedKey is its disk's recovery key, in an armoured age file.
	SealedKey string `json:"sealed_key"`
}

// UnlockRequest has the recovery key of a locked appliance's disk.
type UnlockRequest struct {
	Key string `json:"key"`
}

// UnlockResult comes once the disk is open.
type UnlockResult struct {
	Warnings []string `json:"warnings,omitempty"`
}

// Slot is a boot slot: one of an appliance's two roots.
type Slot struct {
	Name        string    `json:"name"`
	State       SlotState `json:"state" enum:"empty,next,trial,good,failed"`
	Version     string    `json:"version,omitempty"`
	HostKernel  string    `json:"host_kernel,omitempty"`
	Firecracker string    `json:"firecracker,omitempty"`
	Sentinel    bool      `json:"sentinel,omitempty" doc:"Its release leaves a snapshot for the next one's trial, and restores the last one's in its own."`
}

// SlotState says what a slot holds.
type SlotState string

// The states of a slot.
const (
	SlotEmpty  SlotState = "empty"
	SlotNext   SlotState = "next"  // the next boot tries it
	SlotTrial  SlotState = "trial" // running, and not yet found good
	SlotGood   SlotState = "good"
	SlotFailed SlotState = "failed" // tried, and never found good
)

// HostConfig says which config an appliance obeys. It never shows the text, which
// holds secrets.
type HostConfig struct {
	Source      string    `json:"source,omitempty"`
	SHA256      string    `json:"sha256,omitempty" doc:"Of the file."`
	Fault       string    `json:"fault,omitempty" doc:"What is wrong with the config that the host was last given."`
	ConfirmBy   time.Time `json:"confirm_by,omitzero" required:"false" doc:"The config is on trial, and is taken back then."`
	Reverted    string    `json:"reverted,omitempty" doc:"Why the last config that was tried was taken back."`
	Fingerprint string    `json:"fingerprint,omitempty" doc:"The SHA-256 of the public key of the certificate that the host serves, for clients to pin."`
	Warnings    []string  `json:"warnings,omitempty" doc:"What a config that was migrated from an earlier release leaves open, and how to close it."`
}

// ApplyConfigRequest has an appliance try a config.
type ApplyConfigRequest struct {
	Config               string `json:"config" doc:"The text of the TOML file."`
	ConfirmWithinSeconds int64  `json:"confirm_within_seconds,omitempty" minimum:"0" maximum:"3600" doc:"From when it is applied. The default is 120."`
}

// ConfirmConfigRequest keeps the config that is on trial.
type ConfirmConfigRequest struct {
	SHA256 string `json:"sha256,omitempty" doc:"If given, only the config with this digest is confirmed."`
}

// ForceRequest is the body of a reboot or a rollback of the host.
type ForceRequest struct {
	Force bool `json:"force,omitempty" doc:"Go on even if sandboxes would lose their processes."`
}

// HostChange is what an update or a rollback has prepared. It takes effect at the
// next reboot.
type HostChange struct {
	Next     Slot     `json:"next" doc:"What the next boot runs."`
	Warnings []string `json:"warnings,omitempty" doc:"What was forced."`
}

// HostLogOptions choose entries of an appliance's journal.
type HostLogOptions struct {
	Unit     string `query:"unit" pattern:"^[A-Za-z0-9@*:._-]*$" maxLength:"255" doc:"Only this systemd unit's."`
	Sandbox  string `query:"sandbox" pattern:"^[a-z0-9]*$" maxLength:"64" doc:"Only the node's about this sandbox."`
	Lines    int    `query:"lines" minimum:"0" maximum:"100000" doc:"Start this many from the end. The default is 200."`
	Previous bool   `query:"previous" doc:"Of the boot before this one."`
	Follow   bool   `query:"follow" doc:"Wait for more."`
}

// HostLogEntry is one line of /v1/host/logs.
type HostLogEntry struct {
	Time     time.Time `json:"time"`
	Source   string    `json:"source" doc:"The program."`
	Priority int       `json:"priority" doc:"As in syslog: 3 is an error, and 6 is information."`
	Message  string    `json:"message"`
	Error    *Error    `json:"error,omitempty" doc:"Set alone, on the last line of a stream that breaks."`
}
