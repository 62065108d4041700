package node

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/tomlfile"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// Config is a node's settings. Start from DefaultConfig. docs/reference/config.md is
// generated from the comments on its fields.
type Config struct {
	DataDir           string `toml:"data_dir"`            // Where the node keeps all that it has. Without root the default is ~/.local/share/kiln.
	Listen            string `toml:"listen"`              // The address for whatever has none of its own.
	OperatorListen    string `toml:"operator_listen"`     // If set, the only address that takes operators' keys. The local CLI uses it, and it serves no ports.
	OperatorKeySHA256 string `toml:"operator_key_sha256"` // The hash of an operator's key beside the one in admin.key.
	Appliance         bool   `toml:"appliance"`           // Set by an appliance, whose node also manages the host.

	VMM         string `toml:"vmm"`          // firecracker, qemu or auto. auto is Firecracker, and falls back to QEMU only on a lone node that listens on loopback alone.
	Firecracker string `toml:"firecracker"`  // Its path. Empty means KILN_FIRECRACKER, then the cache, then PATH.
	CPUTemplate string `toml:"cpu_template"` // The file of a CPU template, as from `kiln cluster cpu-template`, or the name of one of Firecracker's static ones.
	FirstUID    int    `toml:"first_uid"`    // Jailed VMMs get this user id and those after it.
	Kernel      string `toml:"kernel"`       // An ELF kernel for guests. Empty means the tuned one if it is built, and else the stock one.
	Guest       string `toml:"guest"`        // The path of kiln-guest. Empty means beside this program.

	EarlierFirecrackers []string `toml:"earlier_firecrackers"` // The paths of earlier releases, for snapshots of a format that neither this node nor its store has met.
	Sentinel            bool     `toml:"sentinel"`             // Keep a snapshot on which to try the host's next kernel. The systemd unit and the appliance set it.

	Store string   `toml:"store"` // file://DIR or s3://BUCKET/PREFIX. Empty means a folder in the data folder.
	S3    S3Config `toml:"s3"`
	// Lets a node outside a fleet use an S3 store with no secret. Whoever reads the bucket
	// then reads the sandboxes' memory, disks and tokens, and secrets do not outlive the host.
	UnencryptedStore bool `toml:"unencrypted_store"`

	Cluster    ClusterConfig             `toml:"cluster"`
	TLS        TLSConfig                 `toml:"tls"`
	Sandbox    SandboxConfig             `toml:"sandbox"`
	Pool       PoolConfig                `toml:"pool"`
	Admission  AdmissionConfig           `toml:"admission"`
	Limits     LimitsConfig              `toml:"limits"`
	Egress     EgressConfig              `toml:"egress"`
	Ingress    IngressConfig             `toml:"ingress"`
	Secrets    SecretsConfig             `toml:"secrets"`
	Identity   IdentityConfig            `toml:"identity"`
	SignOn     map[string]SignOnConfig   `toml:"sign_on"` // By a name of your choice, which the console shows.
	Audit      AuditConfig               `toml:"audit"`
	Templates  TemplatesConfig           `toml:"templates"`
	Builds     BuildsConfig              `toml:"builds"`
	Images     ImagesConfig              `toml:"images"`
	Registries map[string]RegistryConfig `toml:"registries"` // By the registry's host. Listing one, even with no keys, lets tenants pull from it at any address.
	Tenants    map[string]TenantConfig   `toml:"tenants"`    // By the tenant's name.

	// Sockets are TCP listeners that are already open, such as systemd's. Each serves
	// the key that names its address, or else Listen if that is at its default.
	Sockets []net.Listener `toml:"-"`
	// Now is the clock for timeouts, retention and usage. Nil means the real one.
	Now func() time.Time `toml:"-"`
	// ShutdownProgress, if set, hears when Shutdown begins to pause sandboxes and after each pause:
	// how many are paused, of how many, and within which time the next should be.
	ShutdownProgress func(paused, total int, next time.Duration) `toml:"-"`
}

// AdmissionConfig says how much the node promises. Zero caps and reserves are
// derived from the host.
type AdmissionConfig struct {
	CPUs             int     `toml:"cpus"`              // Zero means all that the node may run on.
	Memory           Bytes   `toml:"memory"`            // Zero means the host's, or the limit of the node's cgroup.
	CPUOvercommit    float64 `toml:"cpu_overcommit"`    // How many times over the CPUs are promised.
	MemoryOvercommit float64 `toml:"memory_overcommit"` // How many times over the memory is promised. What exceeds it must fit on the disk.
	DiskOvercommit   float64 `toml:"disk_overcommit"`   // How many times over the disk is promised.
	MemoryReserve    Bytes   `toml:"memory_reserve"`    // Kept free. Zero means a 32nd of the memory; on a small host a quarter, up to 1 GiB.
	DiskReserve      Bytes   `toml:"disk_reserve"`      // Kept free. Zero means a 32nd of the disk; on a small one a tenth, up to 2 GiB.
}

// Bytes is written as people type it: "512MiB", "2G".
type Bytes int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error {
	n, err := size.Parse(string(text))
	*b = Bytes(n)
	return err
}

// Duration is written as "90s", "12h" or "30d".
type Duration struct{ time.Duration }

const day = 24 * time.Hour

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) (err error) {
	spelled := strings.ReplaceAll(string(text), " ", "")
	if days, ok := strings.CutSuffix(spelled, "d"); ok {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 16)
		d.Duration = time.Duration(n) * day
	} else {
		d.Duration, err = time.ParseDuration(spelled)
	}
	if err != nil {
		return fmt.Errorf(`%q is not a duration; write one like "90s", "12h" or "30d"`, text)
	}
	return nil
}

// DefaultConfig returns the settings of a node that is given none.
func DefaultConfig() Config {
	return Config{
		DataDir: defaultDataDir(), Listen: "127.0.0.1:7070", VMM: microvm.Auto, FirstUID: 1_900_000_000,
		Sandbox:   defaultSandbox,
		Cluster:   ClusterConfig{Join: []string{}, Labels: map[string]string{}, Lease: Duration{defaultLease}, LeaseMargin: Duration{defaultLeaseMargin}},
		Pool:      defaultPool,
		Admission: AdmissionConfig{CPUOvercommit: 16, MemoryOvercommit: 2, DiskOvercommit: 20},
		Builds:    defaultBuilds,
		Templates: defaultTemplates,
	}
}

func defaultDataDir() string {
	home, err := os.UserHomeDir()
	switch xdg := os.Getenv("XDG_DATA_HOME"); {
	case os.Geteuid() != 0 && xdg != "":
		return filepath.Join(xdg, "kiln")
	case os.Geteuid() != 0 && err == nil:
		return filepath.Join(home, ".local", "share", "kiln")
	default:
		return "/var/lib/kiln"
	}
}

// LoadConfig reads a TOML file over the defaults.
func LoadConfig(path string) (Config, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return DefaultConfig(), fmt.Errorf("read the configuration: %w", err)
	}
	return parseConfig(path, content)
}

// CheckConfig reports what can be seen to be wrong with the text of a node's
// configuration on any machine. Its errors name no file or line.
func CheckConfig(content []byte) error {
	config, err := parseConfig("", content)
	if err != nil {
		_, fault, _ := strings.Cut(err.Error(), ": ")
		return errors.New(fault)
	}
	return config.checkAll()
}

func (c Config) checkAll() error {
	return cmp.Or(c.check(), c.Limits.check(), c.Ingress.check(), c.Audit.check(), c.Identity.check(), c.checkSignOn(), c.Cluster.check(), c.Cluster.checkLease(), c.checkFleetStore())
}

func parseConfig(path string, content []byte) (Config, error) {
	config := DefaultConfig()
	if err := tomlfile.Decode(path, content, &config, "See docs/reference/config.md"); err != nil {
		return config, err
	}
	if err := config.check(); err != nil {
		return config, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

func (c Config) check() error {
	a := c.Admission
	for _, rule := range []struct {
		holds bool
		text  string
	}{
		{c.DataDir != "", "data_dir cannot be empty"},
		{c.Listen != "", `listen cannot be empty; write an address like "127.0.0.1:7070"`},
		{c.FirstUID > 0 && c.FirstUID < 1<<31-1<<16, "first_uid must be an unused user id between 1 and 2147418111"},
		{c.OperatorKeySHA256 == "" || auth.IsHash(c.OperatorKeySHA256), "operator_key_sha256 is 64 hexadecimal digits; `kiln host new-key` makes a key and this line"},
		{a.CPUOvercommit > 0 && a.MemoryOvercommit > 0 && a.DiskOvercommit > 0 && max(a.CPUOvercommit, a.MemoryOvercommit, a.DiskOvercommit) <= 10_000,
			"an overcommit ratio is above 0 and at most 10000; 1 means no overcommit"},
		{min(Bytes(a.CPUs), a.Memory, a.MemoryReserve, a.DiskReserve) >= 0, "admission's caps and reserves cannot be negative"},
		{a.Memory == 0 || a.Memory >= 128<<20 && a.Memory > a.MemoryReserve, `admission.memory leaves no room for a sandbox; write it with a unit, like "64GiB"`},
	} {
		if !rule.holds {
			return errors.New(rule.text)
		}
	}
	return cmp.Or(c.checkTLS(), c.checkTemplates(), c.Sandbox.check(), c.Pool.check())
}
