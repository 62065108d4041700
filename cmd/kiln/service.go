package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
	"github.com/kilnvm/kiln/imagebuild/compose"
)

// A service is one of a Compose project's, which the template's own program reaches into.
type service string

func (s *service) addFlag(flags *pflag.FlagSet, usage string) {
	flags.StringVar((*string)(s), "service", "", usage+" the Compose service `NAME`")
}

func (s service) request(verb string, args ...string) api.ExecRequest {
	return api.ExecRequest{Command: append([]string{compose.ServiceProgram, string(s), verb}, args...), User: "0"}
}

// exec returns the request that runs r's command in the service, or else a shell.
func (s service) exec(r api.ExecRequest) api.ExecRequest {
	var options []string
	add := func(wanted bool, option string) {
		if wanted {
			options = append(options, option)
		}
	}
	add(r.Stdin, "--interactive")
	add(r.Terminal != nil, "--tty")
	add(r.User != "", "--user="+r.User)
	add(r.Workdir != "", "--workdir="+r.Workdir)
	for _, name := range slices.Sorted(maps.Keys(r.Env)) {
		options = append(options, "--env="+name+"="+r.Env[name])
	}
	if len(r.Command) == 0 {
		r.Command = []string{"sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"}
	}
	outer := s.request("exec", slices.Concat(options, []string{"--"}, r.Command)...)
	outer.Stdin, outer.Terminal, outer.TimeoutSeconds = r.Stdin, r.Terminal, r.TimeoutSeconds
	return outer
}

// explain rewords the error of a sandbox that has no services.
func (s service) explain(err error) error {
	if s != "" && api.CodeOf(err) == api.CodeProgramNotFound {
		return errors.New("the sandbox has no services; --service is for a template that was built with --compose")
	}
	return err
}

// copy is transfer.Copy by way of a folder in the sandbox, from and to which Docker copies.
func (s service) copy(ctx context.Context, c *api.Client, from, to transfer.Place, o transfer.Options) error {
	id := from.Sandbox + to.Sandbox
	run := func(r api.ExecRequest) error {
		result, err := c.Exec(ctx, id, r)
		if err == nil && result.Code != 0 {
			err = fmt.Errorf("the service %s: %s", s, strings.TrimSpace(strings.TrimPrefix(result.Stderr, "kiln: ")))
		}
		return s.explain(err)
	}
	stage := transfer.Place{Sandbox: id, Path: "/var/tmp/kiln-cp-" + rand.Text()}
	if err := run(api.ExecRequest{Command: []string{"mkdir", "-m", "755", stage.Path}, User: "0"}); err != nil {
		return err
	}
	defer c.RemoveFile(context.WithoutCancel(ctx), id, stage.Path) //nolint:errcheck // it only takes room

	// A source that ends in "/." stands for its contents, on both legs.
	staged := transfer.Place{Sandbox: id, Path: stage.Path + "/" + path.Base(from.Path)}
	if from.WantsContents() || from.Path == "-" {
		staged.Path = stage.Path + "/."
	}
	if from.Sandbox == "" {
		if err := transfer.Copy(ctx, c, from, stage, o); err != nil {
			return err
		}
		return run(s.request("put", to.Path, staged.Path))
	}
	if err := run(s.request("get", from.Path, strings.TrimSuffix(staged.Path, "/."), fmt.Sprintf("--follow-link=%t", o.FollowLink))); err != nil {
		return err
	}
	return transfer.Copy(ctx, c, staged, to, o)
}
