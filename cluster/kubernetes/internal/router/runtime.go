package router

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"
	"path/filepath"
	"strings"

	"k8s.io/utils/lru"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// runtime serves the routes for which upstream's images carry a server.
type runtime struct {
	// entered has the ids of sandboxes that are known to have their base folder.
	entered *lru.Cache
}

func newRuntime() *runtime { return &runtime{lru.New(1 << 14)} }

type route func(http.ResponseWriter, *http.Request, *target) error

// route returns nil for a request that is not the runtime's. Paths are read by hand, since a
// ServeMux would redirect those with dots or doubled slashes.
func (rt *runtime) route(r *http.Request) route {
	verb, name, hasName := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	onFile := map[string]func(context.Context, http.ResponseWriter, *target, string, string) error{"download": download, "list": list, "exists": exists}[verb]
	var serve route
	switch {
	case r.Method == http.MethodPost && r.URL.Path == "/execute":
		serve = execute
	case r.Method == http.MethodPost && r.URL.Path == "/upload":
		serve = upload
	case r.Method == http.MethodGet && hasName && onFile != nil:
		serve = func(w http.ResponseWriter, r *http.Request, t *target) error {
			file, err := t.locate(name)
			if err != nil {
				return err
			}
			return onFile(r.Context(), w, t, name, file)
		}
	default:
		return nil
	}
	return func(w http.ResponseWriter, r *http.Request, t *target) error {
		if err := rt.enter(r.Context(), t); err != nil {
			return err
		}
		return serve(w, r, t)
	}
}

// enter makes the base folder if the image has none. It is then the container's user's.
func (rt *runtime) enter(ctx context.Context, t *target) error {
	if _, ok := rt.entered.Get(t.id); ok {
		return nil
	}
	_, err := t.kiln.StatFile(ctx, t.id, t.base())
	if api.CodeOf(err) == api.CodeFileNotFound {
		err = t.kiln.WriteArchive(ctx, t.id, t.base(), bytes.NewReader(make([]byte, 1024))) // an archive of nothing
	}
	if err == nil {
		rt.entered.Add(t.id, true)
	}
	return err
}

// base is where commands run, and what paths are under. The variable is that of upstream's runtime.
func (t *target) base() string {
	base := ""
	for _, c := range t.sandbox.Spec.PodTemplate.Spec.Containers {
		for _, v := range c.Env {
			if v.Name == "SANDBOX_BASE_DIR" {
				base = strings.TrimSpace(v.Value)
			}
		}
	}
	return path.Join("/", cmp.Or(base, "app"))
}

func (t *target) locate(name string) (string, error) {
	if name = cmp.Or(strings.TrimLeft(name, "/"), "."); !filepath.IsLocal(name) {
		return "", refuse(http.StatusForbidden, "the path %q leads out of %s", name, t.base())
	}
	return path.Join(t.base(), name), nil
}

func execute(w http.ResponseWriter, r *http.Request, t *target) error {
	var request struct {
		Command string  `json:"command"`
		Timeout float64 `json:"timeout_seconds"`
	}
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&request); err != nil {
		return refuse(http.StatusBadRequest, `the body must be JSON with "command", of up to 1 MiB: %v`, err)
	}
	timeout := cmp.Or(request.Timeout, 300)
	result, err := t.kiln.Exec(r.Context(), t.id, api.ExecRequest{Command: []string{"/bin/sh", "-c", request.Command}, Workdir: t.base(), TimeoutSeconds: timeout})
	if code := api.CodeOf(err); code == api.CodeProgramNotFound || code == api.CodeProgramNotExecutable {
		result = &api.ExecResult{Exit: api.Exit{Code: 127}, Stderr: err.Error()}
	} else if err != nil {
		return err
	}
	if result.Truncated {
		result.Stderr += "\nkiln: some output is missing; write long output to a file"
	}
	if result.TimedOut {
		result.Code, result.Stderr = 124, result.Stderr+fmt.Sprintf("\nkiln: the command timed out after %g seconds", timeout)
	}
	return answer(w, map[string]any{"stdout": result.Stdout, "stderr": result.Stderr, "exit_code": result.Code, "timed_out": result.TimedOut})
}

func upload(w http.ResponseWriter, r *http.Request, t *target) error {
	form, err := r.MultipartReader()
	for err == nil {
		part, partErr := form.NextRawPart()
		if err = partErr; err != nil || part.FormName() != "file" {
			continue
		}
		// FileName would drop the folders.
		_, parameters, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		file, err := t.locate(parameters["filename"])
		if err == nil {
			err = t.kiln.WriteFile(r.Context(), t.id, file, part)
		}
		if err != nil {
			return err
		}
		return answer(w, map[string]string{"message": "uploaded " + file})
	}
	return refuse(http.StatusBadRequest, `the body must be a multipart form with the field "file": %v`, err)
}

// stat answers 404 unless a path is of one type.
func stat(ctx context.Context, t *target, file, kind string) error {
	info, err := t.kiln.StatFile(ctx, t.id, file)
	if err == nil && info.Type != kind {
		return refuse(http.StatusNotFound, "%s is not a %s", file, kind)
	}
	return err
}

func download(ctx context.Context, w http.ResponseWriter, t *target, _, file string) error {
	if err := stat(ctx, t, file, api.FileTypeFile); err != nil {
		return err
	}
	content, err := t.kiln.ReadFile(ctx, t.id, file)
	if err != nil {
		return err
	}
	defer content.Close()
	w.Header().Set("Content-Type", "application/octet-stream")
	if _, err := io.Copy(w, content); err != nil {
		panic(http.ErrAbortHandler) // half a file must not look like a whole one
	}
	return nil
}

func list(ctx context.Context, w http.ResponseWriter, t *target, _, folder string) error {
	if err := stat(ctx, t, folder, api.FileTypeDirectory); err != nil {
		return err
	}
	files, err := t.kiln.ListFiles(ctx, t.id, folder)
	if err != nil {
		return err
	}
	entries := []map[string]any{}
	for _, f := range files {
		if f.Type != api.FileTypeDirectory {
			f.Type = api.FileTypeFile // the clients know only these two
		}
		entries = append(entries, map[string]any{"name": f.Name, "size": f.Size, "type": f.Type, "mod_time": float64(f.ModifiedAt.UnixMicro()) / 1e6})
	}
	return answer(w, entries)
}

func exists(ctx context.Context, w http.ResponseWriter, t *target, name, file string) error {
	_, err := t.kiln.StatFile(ctx, t.id, file)
	if backend.Ignore(err, api.CodeFileNotFound) != nil {
		return err
	}
	return answer(w, map[string]any{"path": name, "exists": err == nil})
}
