package plan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// A Run is a RUN. Its JSON is all that its result is taken to depend on, beside the
// files that it sees: so no secret's value, and no proxy.
type Run struct {
	Argv          []string
	Env           map[string]string
	User, Workdir string
	Offline       bool
	Mounts        []Mount
	// SecretEnv gives variables the ids of their secrets.
	SecretEnv map[string]string
	// Proxies are the proxy variables that need no ARG.
	Proxies map[string]string `json:"-"`
}

// A Kind is a sort of mount.
type Kind string

// The kinds.
const (
	Bind   Kind = "bind"
	Cache  Kind = "cache"
	Secret Kind = "secret"
	Tmpfs  Kind = "tmpfs"
	Script Kind = "script" // a heredoc that names its interpreter
)

// A Mount covers a path during one RUN.
type Mount struct {
	Kind     Kind
	Target   string
	ReadOnly bool
	// From has the Source of a bind, or of a cache's first contents. Nil is the
	// context for a bind, and nothing for a cache.
	From   *Stage `json:"-"`
	Source string
	// ID names a cache or a secret.
	ID             string
	Content        string // of a script
	UID, GID, Mode uint32
	Size           int64
}

const maxMounts = 64

func (p *planner) run(s *Stage, index int, c *instructions.RunCommand) (*Run, error) {
	switch {
	case s.platform != Platform:
		return nil, fmt.Errorf("this node runs %s and emulates nothing, so it cannot RUN in a stage for %s", Platform, s.platform)
	case len(instructions.GetDevices(c)) > 0:
		return nil, errors.New("RUN --device is not supported: a build's VM has no devices to give")
	case len(instructions.GetMounts(c)) > maxMounts:
		return nil, fmt.Errorf("a RUN can have up to %d mounts", maxMounts)
	}
	r := &Run{
		Env: maps.Clone(s.variables), User: s.Config.User, Workdir: s.absolute(""), Offline: instructions.GetNetwork(c) == instructions.NetworkNone,
		SecretEnv: map[string]string{}, Proxies: map[string]string{},
	}
	for _, proxy := range []string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"} {
		for _, name := range []string{proxy, strings.ToUpper(proxy)} {
			if value, ok := p.Args[name]; ok {
				r.Proxies[name] = value
			}
		}
	}
	for _, m := range instructions.GetMounts(c) {
		if err := p.mount(r, s, index, m); err != nil {
			return nil, err
		}
	}
	line := c.ShellDependantCmdLine
	if len(line.Files) > 0 {
		line.CmdLine = []string{r.inline(line)}
	}
	if r.Argv = s.argv(line); len(r.Argv) == 0 {
		return nil, errors.New("RUN needs a command")
	}
	slices.SortStableFunc(r.Mounts, func(a, b Mount) int { return cmp.Compare(a.Target, b.Target) })
	return r, nil
}

// inline returns the script of a RUN that has heredocs.
func (r *Run) inline(line instructions.ShellDependantCmdLine) string {
	script := strings.Join(line.CmdLine, " ")
	if parser.MustParseHeredoc(script) == nil {
		for _, heredoc := range line.Files { // which the shell will read for itself
			script += "\n" + heredoc.Data + heredoc.Name
		}
		return script
	}
	if script = line.Files[0].Data; line.Files[0].Chomp {
		script = parser.ChompHeredocContent(script)
	}
	if !strings.HasPrefix(script, "#!") {
		return script
	}
	const program = "/dev/pipes/script"
	r.Mounts = append(r.Mounts, Mount{Kind: Script, Target: program, ReadOnly: true, Content: script, Mode: 0o755})
	return program
}

func (p *planner) mount(r *Run, s *Stage, index int, text *instructions.Mount) (err error) {
	or := func(given *uint64, otherwise uint32) uint32 {
		if given == nil {
			return otherwise
		}
		return uint32(*given)
	}
	m := Mount{
		Kind: Kind(text.Type), Target: s.absolute(text.Target), ReadOnly: text.ReadOnly, Source: path.Join("/", text.Source),
		UID: or(text.UID, 0), GID: or(text.GID, 0), Mode: or(text.Mode, 0o755) & 0o7777, Size: text.SizeLimit,
	}
	switch m.Kind {
	case Bind, Tmpfs:
	case Cache:
		m.ID = cmp.Or(text.CacheID, m.Target)
	case Secret:
		m.ID, m.Source, m.Mode = cmp.Or(text.Source, text.CacheID, path.Base(text.Target)), "", or(text.Mode, 0o400)&0o777
		if _, given := p.Secrets[m.ID]; !given && text.Required {
			return fmt.Errorf("the secret %q is required; give it with --build-secret id=%[1]s,src=FILE", m.ID)
		}
		if text.Env != nil {
			if r.SecretEnv[cmp.Or(*text.Env, m.ID)] = m.ID; text.Target == "" {
				return nil
			}
		}
		if text.Target == "" {
			m.Target = "/run/secrets/" + path.Base(m.ID)
		}
	default:
		return fmt.Errorf("a mount of type %s is not supported; pass a key or a token with type=secret", m.Kind)
	}
	if m.Target == "/" || text.Target == "" && m.Kind != Secret {
		return errors.New("a mount needs a target other than /")
	}
	m.From, err = p.source(text.From, index)
	r.Mounts = append(r.Mounts, m)
	return err
}
