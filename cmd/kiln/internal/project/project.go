// Package project reads a Compose project on this machine, and parts it into what a node needs:
// the images to pull or build, the files that the services mount, and one Compose file that
// refers to nothing else.
package project

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/types"

	"github.com/kilnvm/kiln/api"
)

// A Project is ready to be sent.
type Project struct {
	Images []Image
	// Files are the paths on this machine to send, by their names in the project's folder.
	Files map[string]string
	// Texts are more of its files, with api.ComposeFile among them.
	Texts map[string][]byte
	// Notes are for the user.
	Notes []string
}

// An Image is one to pull or build.
type Image struct {
	api.ComposeImage
	// Context is empty for one that is pulled. File is the Dockerfile's path, unless the text is there.
	Context, File string
	// SecretFiles are the paths of its build's secrets, by id.
	SecretFiles map[string]string
}

// Load reads files as `docker compose` does, with this process's variables and the project's
// .env. An empty dir means the first file's.
func Load(ctx context.Context, dir string, files []string) (*Project, error) {
	load := func(more ...cli.ProjectOptionsFn) (*types.Project, error) {
		options, err := cli.NewProjectOptions(files, append([]cli.ProjectOptionsFn{
			cli.WithWorkingDirectory(dir), cli.WithOsEnv, cli.WithEnvFiles(), cli.WithDotEnv, cli.WithDefaultProfiles(), cli.WithDiscardEnvFile,
		}, more...)...)
		if err != nil {
			return nil, err
		}
		return options.LoadProject(ctx)
	}
	loaded, err := load()
	if err != nil {
		return nil, err
	}
	written, err := load(cli.WithResolvedPaths(false), cli.WithoutEnvironmentResolution, cli.WithoutLabelsResolution)
	if err != nil {
		return nil, err
	}
	p := &Project{Files: map[string]string{}, Texts: map[string][]byte{}}
	if err := p.takeImages(loaded); err != nil {
		return nil, err
	}
	loaded = loaded.WithoutUnnecessaryResources() // such as the secrets that only builds had
	p.takeFiles(loaded, written)
	encoded, err := loaded.MarshalJSON()
	// Its variables have been filled in, and the guest's Compose must not do that again.
	p.Texts[api.ComposeFile] = bytes.ReplaceAll(encoded, []byte("$"), []byte("$$"))
	return p, err
}

var notInImageName = regexp.MustCompile(`[^a-z0-9]+`)

// takeImages leaves each service with the name of an image that the sandbox will have.
func (p *Project) takeImages(loaded *types.Project) error {
	// Those that build come first, since another may run what they make.
	names := slices.Sorted(maps.Keys(loaded.Services))
	builders := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return loaded.Services[name].Build == nil })
	others := slices.DeleteFunc(names, func(name string) bool { return slices.Contains(builders, name) })
	taken := map[string]string{} // by what the file calls them
	for _, name := range slices.Concat(builders, others) {
		service := loaded.Services[name]
		if service.Build != nil || taken[service.Image] == "" {
			image, err := imageOf(loaded, service)
			if err != nil {
				return fmt.Errorf("the service %s: %w", name, err)
			}
			image.Name = strings.Trim(notInImageName.ReplaceAllString(fmt.Sprintf("%s-%d", strings.ToLower(name), len(p.Images)+1), "-"), "-")
			p.Images, taken[service.Image] = append(p.Images, image), image.Name
		}
		service.Image, service.Build, service.Develop, service.Platform, service.PullPolicy = taken[service.Image], nil, nil, "", ""
		service.Profiles, service.LabelFiles = nil, nil
		loaded.Services[name] = service
	}
	return nil
}

func imageOf(loaded *types.Project, service types.ServiceConfig) (image Image, err error) {
	build := service.Build
	if build == nil {
		if strings.ContainsAny(service.Image, " \t\r\n$\\") || service.Image == "" {
			return image, fmt.Errorf("%q is not an image's name", service.Image)
		}
		image.Dockerfile = api.Dockerfile{Name: service.Name, Text: "FROM " + service.Image, Platform: service.Platform}
		return image, nil
	}
	if !filepath.IsAbs(build.Context) || len(build.AdditionalContexts) > 0 || len(build.SSH) > 0 {
		return image, errors.New("a build takes one context, which is a folder on this machine, and no SSH agent; clone what it needs into that folder")
	}
	image.Context, image.SecretFiles = build.Context, map[string]string{}
	image.Dockerfile = api.Dockerfile{
		Name: service.Name, Text: build.DockerfileInline, Target: build.Target, Platform: service.Platform, NoCache: build.NoCache,
		Args: build.Args.ToMapping(), Secrets: map[string][]byte{},
	}
	if image.File = build.Dockerfile; !filepath.IsAbs(image.File) {
		image.File = filepath.Join(build.Context, image.File)
	}
	for _, use := range build.Secrets {
		if secret, id := loaded.Secrets[use.Source], cmp.Or(use.Target, use.Source); secret.File != "" {
			image.SecretFiles[id] = secret.File
		} else {
			image.Dockerfile.Secrets[id] = []byte(loaded.Environment[secret.Environment])
		}
	}
	return image, nil
}
