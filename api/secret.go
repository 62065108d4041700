package api

import "time"

// SecretBinding lets a sandbox use a secret that it never holds.
type SecretBinding struct {
	Secret string `json:"secret"`
	Env    string `json:"env,omitempty" doc:"The variable that holds the placeholder. The default is the secret's name, with _ for each -."`
}

// Where a secret's value is kept.
const (
	SecretSourceValue    = "value"    // sealed, in the store
	SecretSourceVault    = "vault"    // in the tenant's folder of the node's Vault
	SecretSourceOperator = "operator" // wherever the node's configuration says
)

// Secret describes a credential. No answer ever holds its value.
type Secret struct {
	Name        string            `json:"name"`
	Source      string            `json:"source" doc:"value, vault or operator. The API cannot change an operator's."`
	Vault       *VaultRef         `json:"vault,omitempty"`
	Hosts       []string          `json:"hosts" doc:"The only hosts that get the value."`
	Headers     []string          `json:"headers" doc:"The only headers that get the value."`
	Allow       []string          `json:"allow,omitempty" doc:"If there are any, the only requests that get the value."`
	Deny        []string          `json:"deny,omitempty" doc:"Requests that never get it."`
	Placeholder string            `json:"placeholder" doc:"What a sandbox sends in its stead. It is of no use without a binding."`
	Labels      map[string]string `json:"labels,omitempty"`
	Version     int               `json:"version" doc:"Counts the times that it has been set through the API."`
	CreatedAt   time.Time         `json:"created_at,omitzero"`
	UpdatedAt   time.Time         `json:"updated_at,omitzero"`
}

// VaultRef points at a value in Vault's KV engine.
type VaultRef struct {
	Path  string `json:"path" doc:"Below the tenant's own folder."`
	Field string `json:"field,omitempty" doc:"The default is value."`
}

// SecretRequest makes or replaces a secret. It has exactly one of Value and Vault,
// so nobody can send a stored value to new hosts without knowing it. The other
// fields keep what the secret has if they are left out.
type SecretRequest struct {
	Value   string            `json:"value,omitempty" doc:"One line of 8 to 8192 bytes."`
	Vault   *VaultRef         `json:"vault,omitempty"`
	Hosts   []string          `json:"hosts,omitzero" required:"false" maxItems:"32" doc:"Names, or *.domain for every name below a domain."`
	Headers []string          `json:"headers,omitzero" required:"false" maxItems:"16" doc:"The default is Authorization and X-Api-Key."`
	Allow   []string          `json:"allow,omitzero" required:"false" maxItems:"32" doc:"Rules such as GET,POST api.example.com/repos/a/b/**. With none, any request to its hosts gets the value."`
	Deny    []string          `json:"deny,omitzero" required:"false" maxItems:"32" doc:"Rules of the same form, which beat those that allow."`
	Labels  map[string]string `json:"labels,omitzero" required:"false" maxProperties:"32"`
}

// SecretList lists secrets by name.
type SecretList struct {
	Secrets []Secret `json:"secrets"`
}

// A HeaderRule has the node set headers on a sandbox's HTTPS requests to a host. It
// opens nothing: the egress policy must admit the host too.
type HeaderRule struct {
	Host    string            `json:"host" doc:"A name, or *.domain. A request gets one rule: that of its name, or else of the longest domain."`
	Headers map[string]string `json:"headers" maxProperties:"20" doc:"${secret:NAME} in a value stands for a secret, which must have this host or none, and ${token:NAME} for one of the sandbox's tokens."`
}
