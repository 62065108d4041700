// Package compose builds a Compose project into one root disk: the template api.DockerTemplate,
// the files of each service's image, and the project's own. Start brings the services up.
//
// The images are pulled and built as any Dockerfile's are, so they share its cache, no
// registry's login enters a guest, and a later bake needs no network.
package compose

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
)

// Paths in the template.
const (
	// ProjectDir is the project's folder.
	ProjectDir = "/compose"
	ownDir     = "/opt/kiln/compose"
	// ServiceProgram reaches into a service. Its first lines say how.
	ServiceProgram = ownDir + "/service"
)

// The template's start and ready commands.
const (
	Start = `["` + ownDir + `/up"]`
	Ready = `["test","-e","/run/kiln/compose/up"]`
)

const maxImages = 64

var imageName = regexp.MustCompile(`^[a-z0-9]+([._-]+[a-z0-9]+)*$`)

// Check finds the faults that need no image or context to be found.
func Check(project api.Compose) error {
	if len(project.Images) == 0 || len(project.Images) > maxImages {
		return api.Errorf(api.CodeInvalidRequest, "a Compose project has 1 to %d images, not %d", maxImages, len(project.Images))
	}
	for _, image := range project.Images {
		if !imageName.MatchString(image.Name) || len(image.Name) > 200 {
			return api.Errorf(api.CodeInvalidRequest, "%.220q cannot name a service's image; use up to 200 of a-z and 0-9, with . _ and - between them", image.Name)
		}
		if _, err := dockerfile.Check(image.Dockerfile); err != nil {
			return err
		}
	}
	return nil
}

// Build is dockerfile.Build for a project that has passed Check. opts.Context is as
// api.Compose describes it, and opts.Resolved is not called.
func Build(ctx context.Context, project api.Compose, noCache bool, opts dockerfile.Options) (_ *dockerfile.Image, err error) {
	if opts.Context == nil {
		return nil, errContexts
	}
	contexts, parts := tar.NewReader(opts.Context), map[string]*dockerfile.Image{}
	defer func() {
		for _, part := range parts {
			part.Close() // the result has layers of its own
		}
	}()
	build := func(file api.Dockerfile, context io.Reader) (*dockerfile.Image, error) {
		opts.Context, opts.Resolved, file.NoCache = context, nil, file.NoCache || noCache
		return dockerfile.Build(ctx, file, opts)
	}
	next := func(file api.Dockerfile) (*dockerfile.Image, error) {
		if _, err := contexts.Next(); err != nil {
			return nil, errors.Join(errContexts, err)
		}
		return build(file, contexts)
	}

	text := "FROM " + api.DockerTemplate + "\nUSER root\n"
	var built []namedImage
	for i, image := range project.Images {
		opts.Log("Image " + image.Name)
		part, err := next(image.Dockerfile)
		if err != nil {
			return nil, fmt.Errorf("image %s: %w", image.Name, err)
		}
		parts["part-"+strconv.Itoa(i)], built = part, append(built, namedImage{image.Name, part})
		text += fmt.Sprintf("COPY --from=part-%d / %s/images/%[1]d/\n", i, ownDir)
	}
	opts.Log("Joining the images")
	own, err := build(api.Dockerfile{Name: "scripts", Text: "FROM scratch\nCOPY . /\n"}, bytes.NewReader(ownFiles(built)))
	if err != nil {
		return nil, err
	}
	parts["part-own"], opts.Images = own, parts
	text += fmt.Sprintf("COPY --from=part-own / %s/\nCOPY . %s/\nWORKDIR %[2]s\nENV COMPOSE_FILE=%[2]s/%s\n", ownDir, ProjectDir, api.ComposeFile)
	return next(api.Dockerfile{Name: "project", Text: text})
}

var errContexts = api.Errorf(api.CodeInvalidRequest, "a Compose project's context is a tar archive with a tar archive for each image, and one for its folder")
