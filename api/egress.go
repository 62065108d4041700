package api

import "time"

// EgressMode is what a policy admits before its deny rules.
type EgressMode string

// The modes of an EgressPolicy.
const (
	EgressOpen      EgressMode = "open"      // the public internet
	EgressAllowlist EgressMode = "allowlist" // what the allow rules name
	EgressClosed    EgressMode = "closed"    // nothing, not even DNS
)

// EgressPolicy says what a sandbox may reach, within the operator's ceiling. An
// update replaces the whole of it.
//
// A rule is [tcp://|udp://]HOST[:PORT[-PORT]], where HOST is a domain, *.domain, an
// address, a CIDR range, or * for any.
type EgressPolicy struct {
	Mode   EgressMode `json:"mode,omitempty" enum:"open,allowlist,closed" doc:"The default is allowlist if allow is given, and else open."`
	Allow  []string   `json:"allow,omitzero" maxItems:"1024" doc:"Rules such as pypi.org, *.github.com:443, 8.8.8.0/24 or udp://time.example.com:123."`
	Deny   []string   `json:"deny,omitempty" maxItems:"1024" doc:"Rules of the same form, which beat those that allow."`
	Strict bool       `json:"strict,omitempty" doc:"End TLS at the node, to check the Host of each request too."`
}

// Proxy is a SOCKS5 server that carries all TCP which a sandbox's policy admits. In an update,
// one with no address removes it.
type Proxy struct {
	Address    string `json:"address,omitempty" maxLength:"260" doc:"HOST:PORT."`
	Username   string `json:"username,omitempty"`
	Password   string `json:"password,omitempty" doc:"It is never shown."`
	TLS        bool   `json:"tls,omitempty" doc:"Speak TLS with it."`
	ServerName string `json:"server_name,omitempty" maxLength:"253" doc:"The name in its certificate. The default is its host."`
	CA         string `json:"ca,omitempty" maxLength:"8192" doc:"PEM certificates, in place of the node's roots."`
}

// EgressVerdict is a policy's answer about one destination.
type EgressVerdict struct {
	Allowed bool   `json:"allowed"`
	Reason  string `json:"reason,omitempty" doc:"Why not."`
	Address string `json:"address,omitempty" doc:"What the node would dial first."`
}

// EgressDecision is one line of a node's egress log.
type EgressDecision struct {
	Time     time.Time `json:"time,omitzero"`
	Tenant   string    `json:"tenant,omitempty"`
	Sandbox  string    `json:"sandbox,omitempty"`
	Protocol string    `json:"protocol,omitempty" doc:"tcp, udp or dns."`
	Name     string    `json:"name,omitempty" doc:"What the node resolved, or else what the guest called the address."`
	Address  string    `json:"address,omitempty"`
	Port     uint16    `json:"port,omitempty"`
	Source   string    `json:"source,omitempty" doc:"The node's own address and port on this connection."`
	Allowed  bool      `json:"allowed"`
	Reason   string    `json:"reason,omitempty" doc:"Why it was refused, or why it failed though allowed."`
	Omitted  int64     `json:"omitted,omitempty" doc:"How many of the sandbox's refusals and DNS queries before this line came too fast to be logged."`
	Error    *Error    `json:"error,omitempty" doc:"Alone on the last line, if the rest of the log could not be read."`
}

// EgressLogOptions select decisions. Zero fields select all.
type EgressLogOptions struct {
	Tenant     string    `query:"tenant" doc:"An operator sees every tenant unless one is named. Others see only their own."`
	Sandbox    string    `query:"sandbox" doc:"It may have been deleted."`
	Host       string    `query:"host" doc:"A name or an address."`
	SourcePort uint16    `query:"source_port" doc:"The node's port, as an abuse report gives it."`
	Since      time.Time `query:"since"`
	Until      time.Time `query:"until"`
	Denied     bool      `query:"denied" doc:"Only refusals."`
}
