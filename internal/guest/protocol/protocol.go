// Package protocol holds what the node and kiln-guest agree on: the guest's
// devices and addresses here, and the RPC schemas in the packages below.
package protocol

// Revision is what this agent reports from Wake. It grows with the protocol, and is 3 in
// release 1.
const Revision = 8

// MaxFreeExtents bounds the answer to FreezeDisk.
const MaxFreeExtents = 1 << 16

// MaxEntries bounds the answer of EntriesRoute.
const MaxEntries = 100_000

// Port is where the agent listens on the control link.
const Port = 49983

// EnvSocket is an abstract Unix socket of the workload's, from which root and the
// default user read the sandbox's variables as JSON. It is for a server that started
// with the template, before there were any.
const EnvSocket = "@kiln/env"

// IDVariable holds the host name in a sandbox that has it, and so is right in a fork too.
const IDVariable = "E2B_SANDBOX_ID"

// TokenHeader carries the access token. Until the first Wake there is none.
const TokenHeader = "X-Access-Token"

// A Link is one of a guest's two network interfaces. Every guest has the same
// addresses, because a snapshot remembers them. The agent tells the interfaces
// apart by MAC address.
type Link struct {
	HostIP, GuestIP   string
	HostMAC, GuestMAC string
}

// PrefixLength is the size of each link's subnet.
const PrefixLength = 24

// The host's MAC addresses are those that QEMU's user networking derives from
// the host's IP addresses, so that one neighbour entry suits it and a tap.
var (
	// ControlLink carries the node's calls. The workload does not see it.
	ControlLink = Link{
		HostIP: "169.254.0.1", HostMAC: "52:55:a9:fe:00:01",
		GuestIP: "169.254.0.2", GuestMAC: "06:00:a9:fe:00:02",
	}
	// WorkloadLink is the workload's eth0.
	WorkloadLink = Link{
		HostIP: "169.254.1.1", HostMAC: "52:55:a9:fe:01:01",
		GuestIP: "169.254.1.2", GuestMAC: "06:00:a9:fe:01:02",
	}
)

// Paths in the initramfs.
const (
	// InitPath is kiln-guest itself.
	InitPath = "/init"
	// ModulesDir, if present, holds uncompressed kernel modules that the agent
	// loads in the order of their names.
	ModulesDir = "/modules"
	// SystemdWanted, if present, has the image's systemd started, if it has one.
	SystemdWanted = "/systemd"
	// ToolsDir, if present, holds resize2fs with its libraries and their loader.
	ToolsDir = "/tools"
)

// Paths that the workload sees, since revision 6.
const (
	AgentDir = "/run/kiln"
	// AgentPath is kiln-guest itself. With SFTPArgument, it serves that on its standard streams.
	// With ListensArgument and a port, it succeeds if that takes connections.
	AgentPath       = AgentDir + "/kiln-guest"
	SFTPArgument    = "sftp"
	ListensArgument = "listens"
	// SystemdRuns is there if systemd is PID 1, or is about to be.
	SystemdRuns = AgentDir + "/systemd"
)

// LoginPathVariable carries a login shell's PATH past /etc/profile, which would replace it.
const LoginPathVariable = "KILN_LOGIN_PATH"

// A guest's virtio disks are the image, which is read-only, the sandbox's private ext4, and since
// revision 7 the bays for volumes, the read-only ones first. It finds them in that order or the reverse.
const (
	Bays         = 8
	ReadOnlyBays = 4
)

// MemoryStep is the least that Linux adds to its memory, or gives back.
const MemoryStep = 4 << 20

// SharePort is where a shared volume's server listens, on its control link. A guest finds the nth of its
// shared volumes at SharePort+n of the host's end.
const SharePort = 2049

// ReaderIP is the address from which the node connects to that for a guest that may only read. It is
// the only other one that a namespace has.
var ReaderIP = WorkloadLink.HostIP

// ReadyLine is what a booted agent prints on the console once it listens. Probing the
// port instead would take CPU from the boot.
const ReadyLine = "kiln-guest: ready"

// FatalPrefix starts the console line on which the agent says why it cannot go
// on, before it stops the machine.
const FatalPrefix = "kiln-guest: fatal: "

// HTTP routes beside the RPC services.
const (
	// HealthRoute answers 204, with no token.
	HealthRoute = "/health"
	// LoadRoute tells the use of CPU, memory and disk, in envd's form.
	LoadRoute = "/metrics"
	// FilesRoute is envd's upload and download.
	FilesRoute = "/files"
	// ArchiveRoute moves trees as tar streams, for `kiln cp`. GET sends the file
	// or folder at ?path= under its base name. PUT unpacks into the folder at
	// ?path=. With ?username= the result belongs to that user, else to the
	// default user. Errors have the form of FilesRoute's.
	ArchiveRoute = "/kiln/v1/archive"
	// EntryRoute is about the file or folder at ?path=, and answers with its entry as JSON. GET describes
	// it, PUT writes a file, POST makes a folder, PATCH changes it and DELETE removes it. The middle three
	// take ?uid=, ?gid= and ?mode=, and the two that make one ?force and ?folder_mode=. Since revision 7.
	EntryRoute = "/kiln/v1/entry"
	// EntriesRoute lists the folder at ?path=, down to ?depth=. Since revision 7.
	EntriesRoute = "/kiln/v1/entries"
	// DialRoute connects to the workload's TCP port ?port=, at 127.0.0.1, ::1 or
	// eth0's address, whichever accepts first in that order. The request is a GET
	// that upgrades to DialProtocol. If nothing listens, the answer is 502.
	DialRoute = "/kiln/v1/dial"
)

// DialProtocol is a TCP connection's bytes, unframed, with its half-close and reset.
const DialProtocol = "kiln-tcp"

// BundleFile has the system's certificate authorities and the tenant's. It is below a guest's root.
const BundleFile = "run/kiln-ca/bundle.crt"
