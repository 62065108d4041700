package node

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node/internal/auth"
	"github.com/kilnvm/kiln/node/internal/catalog"
)

// Config is a node's settings. Start from DefaultConfig; docs/configuration.md
// describes each key.
type Config struct {
	DataDir string `toml:"data_dir"`
	Listen  string `toml:"listen"`
	// OperatorListen, if set, is the only address that takes operators' keys.
	OperatorListen string `toml:"operator_listen"`
	// OperatorKeySHA256, if set, is the hash of an operator's key beside the one in admin.key.
	OperatorKeySHA256 string `toml:"operator_key_sha256"`
	// Appliance is set by an appliance, whose node also manages the host.
	Appliance bool `toml:"appliance"`

	VMM         string `toml:"vmm"`          // auto, firecracker or qemu
	Firecracker string `toml:"firecracker"`  // its path; empty means to look for it
	CPUTemplate string `toml:"cpu_template"` // a static template's name, or a custom one's file
	FirstUID    int    `toml:"first_uid"`    // jailed VMMs get this id and those after it
	Kernel      string `toml:"kernel"`       // empty means the tuned kernel, else the stock one
	Guest       string `toml:"guest"`        // kiln-guest; empty means beside this program

	Store string   `toml:"store"` // file://DIR or s3://BUCKET/PREFIX; empty means a folder in DataDir
	S3    S3Config `toml:"s3"`

	Cluster    ClusterConfig             `toml:"cluster"`
	TLS        TLSConfig                 `toml:"tls"`
	Sandbox    SandboxConfig             `toml:"sandbox"`
	Pool       PoolConfig                `toml:"pool"`
	Admission  AdmissionConfig           `toml:"admission"`
	Limits     LimitsConfig              `toml:"limits"`
	Egress     EgressConfig              `toml:"egress"`
	Ingress    IngressConfig             `toml:"ingress"`
	Secrets    SecretsConfig             `toml:"secrets"`
	Templates  TemplatesConfig           `toml:"templates"`
	Builds     BuildsConfig              `toml:"builds"`
	Images     ImagesConfig              `toml:"images"`
	Registries map[string]RegistryConfig `toml:"registries"` // by host
	Tenants    map[string]TenantConfig   `toml:"tenants"`    // by name

	// Sockets are TCP listeners that are already open, such as systemd's. Each serves
	// the key that names its address, or else Listen if that is at its default.
	Sockets []net.Listener `toml:"-"`
	// Now is the clock for timeouts, retention and usage. Nil means the real one.
	Now func() time.Time `toml:"-"`
}

// TLSConfig names PEM files, which are read again whenever they change.
type TLSConfig struct {
	Certificate string `toml:"certificate"`
	Key         string `toml:"key"`
}

// SandboxConfig holds the size of templates that state none, and time limits.
type SandboxConfig struct {
	CPUs                int      `toml:"cpus"`
	Memory              Bytes    `toml:"memory"`
	Disk                Bytes    `toml:"disk"`
	StartTimeout        Duration `toml:"start_timeout"`
	Retention           Duration `toml:"retention"` // of paused and failed sandboxes
	CheckpointRetention Duration `toml:"checkpoint_retention"`
}

// AdmissionConfig says how much the node promises. Zero caps and reserves are
// derived from the host.
type AdmissionConfig struct {
	CPUs             int     `toml:"cpus"`
	Memory           Bytes   `toml:"memory"`
	CPUOvercommit    float64 `toml:"cpu_overcommit"`
	MemoryOvercommit float64 `toml:"memory_overcommit"`
	DiskOvercommit   float64 `toml:"disk_overcommit"`
	MemoryReserve    Bytes   `toml:"memory_reserve"`
	DiskReserve      Bytes   `toml:"disk_reserve"`
}

// TemplatesConfig bounds what the node keeps of templates unasked.
type TemplatesConfig struct {
	UnusedSize Bytes `toml:"unused_size"` // of all builds that have no tag
	MaxSizes   int   `toml:"max_sizes"`   // of one build, beside its own, for each tenant
}

// BuildsConfig bounds builds. CPUs, Memory and Disk are what a Dockerfile's steps get,
// unless the template is larger or the request says otherwise.
type BuildsConfig struct {
	CPUs      int      `toml:"cpus"`
	Memory    Bytes    `toml:"memory"`
	Disk      Bytes    `toml:"disk"`
	Timeout   Duration `toml:"timeout"`
	CacheSize Bytes    `toml:"cache_size"` // of steps and cache mounts, for all tenants together
}

func (b BuildsConfig) size() api.Size {
	return api.Size{CPUs: b.CPUs, MemoryBytes: int64(b.Memory), DiskBytes: int64(b.Disk)}
}

// ImagesConfig overrides the limits of package rootfs.
type ImagesConfig struct {
	MaxSize    Bytes `toml:"max_size"`
	MaxEntries int   `toml:"max_entries"`
	MaxDepth   int   `toml:"max_depth"`
	CacheSize  Bytes `toml:"cache_size"`
}

// RegistryConfig says how to reach one image registry.
type RegistryConfig struct {
	Mirrors  []string `toml:"mirrors"`
	CAFile   string   `toml:"ca_file"`
	Insecure bool     `toml:"insecure"`
}

// S3Config says how to reach an S3 store. Empty fields come from the AWS_* variables.
type S3Config struct {
	Endpoint            string `toml:"endpoint"`
	Region              string `toml:"region"`
	AccessKey           string `toml:"access_key"`
	SecretKey           string `toml:"secret_key"`
	CAFile              string `toml:"ca_file"`
	InstanceCredentials bool   `toml:"instance_credentials"`
}

// TenantConfig is what the operator sets for one tenant.
type TenantConfig struct {
	Key KeyConfig `toml:"key"`
}

// KeyConfig names the key under which a tenant's data is stored.
type KeyConfig struct {
	AgeIdentity string       `toml:"age_identity"` // a file
	Vault       *VaultConfig `toml:"vault"`
	// ReadUnencrypted accepts what was stored before the key was configured.
	ReadUnencrypted bool `toml:"read_unencrypted"`
}

// VaultConfig names a key of Vault's transit engine.
type VaultConfig struct {
	Address   string `toml:"address"`
	Mount     string `toml:"mount"`
	Key       string `toml:"key"`
	TokenFile string `toml:"token_file"`
	Namespace string `toml:"namespace"`
	CAFile    string `toml:"ca_file"`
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
		Sandbox: SandboxConfig{
			CPUs: 1, Memory: 512 << 20, Disk: 8 << 30, StartTimeout: Duration{microvm.DefaultStartTimeout},
			Retention: Duration{30 * day}, CheckpointRetention: Duration{7 * day},
		},
		Cluster:   ClusterConfig{Join: []string{}, Labels: map[string]string{}, Lease: Duration{defaultLease}, LeaseMargin: Duration{defaultLeaseMargin}},
		Pool:      PoolConfig{Slots: 64, BaseMin: 1, BaseMax: 4},
		Admission: AdmissionConfig{CPUOvercommit: 16, MemoryOvercommit: 2, DiskOvercommit: 20},
		Builds:    BuildsConfig{CPUs: 1, Memory: 2 << 30, Disk: 16 << 30, Timeout: Duration{4 * time.Hour}, CacheSize: 20 << 30},
		Templates: TemplatesConfig{UnusedSize: 20 << 30, MaxSizes: 8},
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
	return cmp.Or(c.check(), c.Limits.check(), c.Ingress.check(), c.Cluster.check(), c.Cluster.checkLease(), c.checkFleetStore())
}

func parseConfig(path string, content []byte) (Config, error) {
	config := DefaultConfig()
	if bytes.HasPrefix(content, []byte{0xff, 0xfe}) || bytes.HasPrefix(content, []byte{0xfe, 0xff}) {
		return config, fmt.Errorf("%s is saved as UTF-16; save it as UTF-8", path)
	}
	err := toml.NewDecoder(bytes.NewReader(bytes.TrimPrefix(content, []byte("\ufeff")))).DisallowUnknownFields().Decode(&config)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return config, fmt.Errorf("%s:%d: there is no key %q; docs/configuration.md lists them", path, line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if fault, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := fault.Position()
		return config, fmt.Errorf("%s:%d: %s", path, line, strings.TrimPrefix(fault.Error(), "toml: "))
	}
	if err == nil {
		err = config.check()
	}
	if err != nil {
		return config, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

func (c Config) defaultSize() api.Size {
	return api.Size{CPUs: c.Sandbox.CPUs, MemoryBytes: int64(c.Sandbox.Memory), DiskBytes: int64(c.Sandbox.Disk)}
}

func (c Config) check() error {
	a, s := c.Admission, c.Sandbox
	for _, rule := range []struct {
		holds bool
		text  string
	}{
		{c.DataDir != "", "data_dir cannot be empty"},
		{c.Listen != "", `listen cannot be empty; write an address like "127.0.0.1:7070"`},
		{c.FirstUID > 0 && c.FirstUID < 1<<31-1<<16, "first_uid must be an unused user id between 1 and 2147418111"},
		{c.OperatorKeySHA256 == "" || auth.IsHash(c.OperatorKeySHA256), "operator_key_sha256 is 64 hexadecimal digits; `kiln host new-key` makes a key and this line"},
		{(c.TLS.Certificate == "") == (c.TLS.Key == ""), "tls.certificate and tls.key go together"},
		{a.CPUOvercommit > 0 && a.MemoryOvercommit > 0 && a.DiskOvercommit > 0 && max(a.CPUOvercommit, a.MemoryOvercommit, a.DiskOvercommit) <= 10_000,
			"an overcommit ratio is above 0 and at most 10000; 1 means no overcommit"},
		{min(Bytes(a.CPUs), a.Memory, a.MemoryReserve, a.DiskReserve) >= 0, "admission's caps and reserves cannot be negative"},
		{a.Memory == 0 || a.Memory >= 128<<20 && a.Memory > a.MemoryReserve, `admission.memory leaves no room for a sandbox; write it with a unit, like "64GiB"`},
		{c.Builds.Timeout.Duration > 0 && c.Builds.CacheSize >= 0, "builds.timeout must be above zero, and builds.cache_size cannot be negative"},
		{c.Templates.UnusedSize >= 0 && c.Templates.MaxSizes >= 0, "templates.unused_size and templates.max_sizes cannot be negative"},
		{min(s.StartTimeout.Duration, s.Retention.Duration, s.CheckpointRetention.Duration) > 0,
			"sandbox.start_timeout, sandbox.retention and sandbox.checkpoint_retention must be above zero"},
	} {
		if !rule.holds {
			return errors.New(rule.text)
		}
	}
	if err := catalog.CheckSize(c.Builds.size()); err != nil {
		return fmt.Errorf("[builds]: %w", err)
	}
	if err := catalog.CheckSize(c.defaultSize()); err != nil {
		return fmt.Errorf("[sandbox]: %w", err)
	}
	return c.Pool.check()
}
