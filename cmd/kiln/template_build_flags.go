package main

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
)

// dockerfileFlags are those that only a build from a folder takes.
type dockerfileFlags struct {
	set     *pflag.FlagSet
	file    api.Dockerfile
	context transfer.Context
	secrets []string
}

func newDockerfileFlags(builder *api.Size) *dockerfileFlags {
	d := &dockerfileFlags{set: pflag.NewFlagSet("dockerfile", pflag.ContinueOnError), file: api.Dockerfile{Args: map[string]string{}}}
	d.set.StringVarP(&d.context.File, "file", "f", "", "read the Dockerfile from `PATH`, or from standard input for - (default DIR/Dockerfile)")
	d.set.StringVar(&d.file.Target, "target", "", "build this `STAGE`, not the last")
	d.set.StringVar(&d.file.Platform, "platform", "", "insist on `OS/ARCH`, such as linux/amd64")
	d.set.Var(argFlag(d.file.Args), "build-arg", "give an ARG its value; a NAME alone takes it from the environment")
	d.set.StringArrayVar(&d.secrets, "build-secret", nil, "offer RUN --mount=type=secret a secret: `id=ID,src=FILE` or id=ID,env=VARIABLE")
	d.set.IntVar(&builder.CPUs, "build-cpus", 0, "virtual CPUs for RUN")
	d.set.Var(bytesFlag(&builder.MemoryBytes), "build-memory", "memory for RUN")
	d.set.Var(bytesFlag(&builder.DiskBytes), "build-disk", "room for what a stage's RUN steps write")
	return d
}

// given returns the name of one that was given, if any was.
func (d *dockerfileFlags) given() (name string) {
	d.set.VisitAll(func(f *pflag.Flag) {
		if f.Changed {
			name = f.Name
		}
	})
	return name
}

// argFlag collects values for ARG, one to a flag.
func argFlag(args map[string]string) parsedFlag {
	return parsedFlag{"NAME[=VALUE]", func(text string) error {
		name, value, ok := strings.Cut(text, "=")
		if name == "" {
			return errors.New("write NAME=VALUE, or the NAME of a variable")
		}
		if !ok {
			value, ok = os.LookupEnv(name)
		}
		if ok {
			args[name] = value
		}
		return nil
	}}
}

// readSecrets reads what the flags name, in the form of `docker build --secret`.
func (d *dockerfileFlags) readSecrets(stdin io.Reader) error {
	d.file.Secrets = map[string][]byte{}
	for _, text := range d.secrets {
		fields, err := csv.NewReader(strings.NewReader(text)).Read()
		spec := map[string]string{"id": "", "type": "", "src": "", "source": "", "env": ""}
		known := len(spec)
		for _, field := range fields {
			key, value, _ := strings.Cut(field, "=")
			spec[key] = value
		}
		id, file, variable := spec["id"], cmp.Or(spec["src"], spec["source"]), spec["env"]
		if err != nil || id == "" || len(spec) > known {
			return usagef("write --build-secret id=ID,src=FILE or id=ID,env=VARIABLE")
		}
		if spec["type"] == "env" {
			file, variable = "", cmp.Or(variable, file)
		}
		if file != "" {
			if d.file.Secrets[id], err = transfer.ReadSmall(file, stdin, transfer.MaxBuildSecret); err != nil {
				return fmt.Errorf("the build secret %s: %w", id, err)
			}
		} else if value, ok := os.LookupEnv(cmp.Or(variable, id)); ok {
			d.file.Secrets[id] = []byte(value)
		} else {
			return fmt.Errorf("the build secret %s: the variable %s is not set", id, cmp.Or(variable, id))
		}
	}
	return nil
}
