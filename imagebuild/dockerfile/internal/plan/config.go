package plan

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/kilnvm/kiln/api"
)

// follow applies one instruction to s, the stage at index. step has its place and text.
func (p *planner) follow(s *Stage, index int, command instructions.Command, step Step) (err error) {
	if arg, ok := command.(*instructions.ArgCommand); ok {
		return p.declare(s.variables, arg)
	}
	if err := p.expandAll(command, s.variables); err != nil {
		return err
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		step.Run, err = p.run(s, index, c)
	case *instructions.CopyCommand:
		step.Copy, err = p.copy(s, index, c)
	case *instructions.AddCommand:
		step.Copy, err = add(s, c)
	case *instructions.WorkdirCommand:
		s.Config.WorkingDir = s.absolute(c.Path)
		step.Copy = &Copy{Dest: s.Config.WorkingDir + "/", Chown: s.Config.User}
	case *instructions.ExposeCommand:
		return p.expose(s, c.Ports)
	default:
		return s.configure(command)
	}
	s.Steps = append(s.Steps, step)
	return cmp.Or(err, p.count(s))
}

// configure follows the instructions that change no file.
func (s *Stage) configure(command instructions.Command) error {
	config := &s.Config
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			if pair.Key == "" || strings.Contains(pair.Key, "=") {
				return fmt.Errorf("%q cannot name a variable", pair.Key)
			}
			if len(config.Env) > maxVariables {
				return fmt.Errorf("an image can have up to %d variables", maxVariables)
			}
			if s.setEnv(pair.Key, pair.Value); c.Unset {
				delete(s.variables, pair.Key)
				config.Env = slices.DeleteFunc(config.Env, func(v string) bool { return v == pair.Key+"=" })
			}
		}
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			if put(&config.Labels, pair.Key, pair.Value); c.Unset {
				delete(config.Labels, pair.Key)
			}
		}
	case *instructions.VolumeCommand:
		for _, volume := range c.Volumes {
			if put(&config.Volumes, volume, api.Empty{}); c.Unset {
				delete(config.Volumes, volume)
			}
		}
	case *instructions.CmdCommand:
		config.Cmd, s.hasCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		if config.Entrypoint = s.argv(c.ShellDependantCmdLine); !s.hasCmd {
			config.Cmd = nil // it was meant for another program
		}
	case *instructions.HealthCheckCommand:
		h := c.Health
		config.Healthcheck = &api.Healthcheck{
			Test: h.Test, Interval: int64(h.Interval), Timeout: int64(h.Timeout),
			StartPeriod: int64(h.StartPeriod), StartInterval: int64(h.StartInterval), Retries: h.Retries,
		}
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.OnbuildCommand:
		config.OnBuild = append(config.OnBuild, c.Expression)
	case *instructions.MaintainerCommand:
	default:
		return fmt.Errorf("%s is not supported", strings.ToUpper(command.Name()))
	}
	return nil
}

func put[V any](m *map[string]V, key string, value V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = value
}

func (s *Stage) setEnv(name, value string) {
	s.variables[name] = value
	if i := slices.IndexFunc(s.Config.Env, func(v string) bool { return strings.HasPrefix(v, name+"=") }); i >= 0 {
		s.Config.Env[i] = name + "=" + value
	} else {
		s.Config.Env = append(s.Config.Env, name+"="+value)
	}
}

func (s *Stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.Config.WorkingDir, name)
}

func (s *Stage) argv(line instructions.ShellDependantCmdLine) []string {
	switch {
	case !line.PrependShell:
		return line.CmdLine
	case len(s.Config.Shell) == 0:
		return []string{"/bin/sh", "-c", strings.Join(line.CmdLine, " ")}
	}
	return append(slices.Clone(s.Config.Shell), strings.Join(line.CmdLine, " "))
}

func (p *planner) expose(s *Stage, words []string) error {
	for _, word := range words {
		ports, err := p.expand(word, s.variables)
		if err != nil {
			return err
		}
		for spec := range strings.FieldsSeq(ports) {
			// Docker takes a host's address and port here too, and ignores them.
			numbers, protocol, _ := strings.Cut(strings.ToLower(spec[strings.LastIndex(spec, ":")+1:]), "/")
			if protocol == "" {
				protocol = "tcp"
			}
			from, to, isRange := strings.Cut(numbers, "-")
			if !isRange {
				to = from
			}
			first, fromErr := strconv.ParseUint(from, 10, 16)
			last, toErr := strconv.ParseUint(to, 10, 16)
			if fromErr != nil || toErr != nil || last < first || !slices.Contains([]string{"tcp", "udp", "sctp"}, protocol) {
				return fmt.Errorf("%q is not a port, such as 80, 53/udp or 8000-8010", spec)
			}
			for port := first; port <= last; port++ {
				put(&s.Config.ExposedPorts, fmt.Sprintf("%d/%s", port, protocol), api.Empty{})
			}
			if err := p.spend(32 * int(last-first)); err != nil {
				return err
			}
		}
	}
	return nil
}
