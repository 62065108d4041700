package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"mime"
	"mime/multipart"
	"reflect"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/httpapi/jsonbound"
	"github.com/kilnvm/kiln/node/internal/problem"
)

type inBuild struct {
	Unread
	Patient
}

func (s *Server) buildRoutes() {
	request := schemaOf[api.BuildRequest](s)
	register(s, route{
		pattern: "POST /v1/templates", id: "build-template", scope: api.ScopeTenant, summary: "Bake a template; closing the connection cancels the build",
		response: linesOf[api.BuildEvent](s),
		request: map[string]*huma.MediaType{
			"application/json": {Schema: request},
			"multipart/form-data": {Schema: &huma.Schema{Type: huma.TypeObject, Properties: map[string]*huma.Schema{
				"request": request,
				"image":   {Type: huma.TypeString, Format: "binary", Description: "An OCI archive. It comes after the request."},
				"context": {Type: huma.TypeString, Format: "binary", Description: "A Dockerfile's files, as a tar archive that may be compressed. It comes after the request."},
			}}},
		},
	}, s.buildTemplate)
}

func (s *Server) buildTemplate(ctx context.Context, in *inBuild) (*huma.StreamResponse, error) {
	request, archive, err := readBuild(&in.Unread)
	if err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "read the build request: %.500v", err)
	}
	if err := s.Catalog.CheckChange(tenant(ctx), caller(ctx).Operator, request.Name, request.Publish); err != nil {
		return nil, err
	}
	if request.Checkpoint != nil {
		if err := s.Tenants.CheckStorage(tenant(ctx)); err != nil {
			return nil, err
		}
		if archive != nil || !reflect.DeepEqual(request, api.BuildRequest{Name: request.Name, Checkpoint: request.Checkpoint, NoCache: request.NoCache}) {
			return nil, api.Errorf(api.CodeInvalidRequest, "a checkpoint fixes a template's image, commands, secrets and size; give only the name with it")
		}
		t, err := s.Sandboxes.MakeTemplate(ctx, tenant(ctx), request.Name, *request.Checkpoint)
		return lines(func(send func(any) bool) { send(api.BuildEvent{Template: t}) }), err
	}
	request.WaitForRoomSeconds = in.WaitForRoomSeconds
	order, err := s.Catalog.Builder.Order(tenant(ctx), caller(ctx).Operator, request)
	if err != nil {
		return nil, err
	}
	tracked, err := s.track(ctx, request.Name)
	if err != nil {
		order.Cancel()
		return nil, err
	}
	if archive != nil {
		receiving, cancel := s.untilStopping(ctx)
		defer cancel()
		if err := order.Receive(receiving, archive); err != nil {
			order.Cancel()
			refusal := problem.From(err, api.CodeInvalidRequest)
			tracked.end(api.BuildEvent{Error: refusal})
			return nil, refusal
		}
	}
	// Until the body has been read to its end, the server does not notice a client leaving.
	_, _ = io.CopyN(io.Discard, in.reader, maxBody)
	return s.streamBuild(ctx, tracked, api.CodeBuildFailed, order.Run)
}

// readBuild returns the request and, if one follows it, the unread archive.
func readBuild(in *Unread) (request api.BuildRequest, archive io.Reader, err error) {
	mediaType, parameters, _ := mime.ParseMediaType(in.mediaType)
	if mediaType != "multipart/form-data" {
		return request, nil, decodeStrictly(in.reader, &request)
	}
	parts := multipart.NewReader(in.reader, parameters["boundary"])
	next := func(name string) (io.Reader, error) {
		part, err := parts.NextPart()
		if err != nil || part.FormName() != name {
			return nil, api.Errorf(api.CodeInvalidRequest, `the form needs the part "request" and then the part "image", or with a Dockerfile or a Compose project the part "context"`)
		}
		return part, nil
	}
	first, err := next("request")
	if err == nil {
		err = decodeStrictly(first, &request)
	}
	if err == nil && (request.Dockerfile != nil || request.Compose != nil) {
		archive, err = next("context")
	} else if err == nil {
		archive, err = next("image")
	}
	return request, archive, err
}

func decodeStrictly(r io.Reader, value any) error {
	content, err := io.ReadAll(io.LimitReader(r, maxBody+1))
	if err := cmp.Or(err, jsonbound.Check(content)); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(content, bom)))
	decoder.DisallowUnknownFields()
	return decoder.Decode(value)
}
