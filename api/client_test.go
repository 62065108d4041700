package api_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/kilnvm/kiln/api"
)

func serve(t *testing.T, handler http.HandlerFunc, opts ...api.Option) *api.Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	c, err := api.NewClient(server.URL+"/", "secret\n", opts...)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// write sends each value as a line, with a keep-alive before it.
func write(w http.ResponseWriter, values ...any) {
	for _, value := range values {
		line, _ := json.Marshal(value)
		fmt.Fprintf(w, "\n%s\n", line)
	}
	w.(http.Flusher).Flush()
}

func refuse(w http.ResponseWriter, code api.Code) {
	problem := api.Errorf(code, "no")
	w.WriteHeader(problem.Status)
	write(w, problem)
}

func errOf[T any](_ T, err error) error { return err }

func TestRequests(t *testing.T) {
	var got string
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if auth := r.Header.Get("Authorization"); auth != "Bearer secret" {
			t.Errorf("Authorization is %q", auth)
		}
		body, _ := io.ReadAll(r.Body)
		got = strings.Join(strings.Fields(fmt.Sprintln(r.Method, r.RequestURI, r.Header.Get(api.IdempotencyKeyHeader), string(body))), " ")
		write(w, struct{}{})
	})
	ctx := t.Context()
	check := func(err error, want string) {
		t.Helper()
		if err != nil || got != want {
			t.Errorf("sent %s (error %v)\nwant %s", got, err, want)
		}
	}
	const s = " /v1/sandboxes/s"
	check(errOf(c.CreateSandbox(ctx, api.CreateRequest{Template: "t", IdempotencyKey: "k"})), `POST /v1/sandboxes k {"template":"t"}`)
	check(errOf(c.ListSandboxes(ctx, api.ListOptions{State: api.StatePaused, Limit: 5, Labels: map[string]string{"b": "x&y", "a": ""}})),
		`GET /v1/sandboxes?label=a%3D&label=b%3Dx%26y&limit=5&state=paused`)
	check(errOf(c.GetSandbox(ctx, "a/b?c")), `GET /v1/sandboxes/a%2Fb%3Fc`)
	check(errOf(c.UpdateSandbox(ctx, "s", api.UpdateRequest{Labels: map[string]string{}})), "PATCH"+s+` {"labels":{}}`)
	check(c.DeleteSandbox(ctx, "s"), "DELETE"+s)
	check(errOf(c.Fork(ctx, "s", api.ForkRequest{Count: 2, IdempotencyKey: "k"})), "POST"+s+`/fork k {"count":2}`)
	check(c.DeleteCheckpoint(ctx, "s", "c"), "DELETE"+s+"/checkpoints/c")
	check(errOf(c.Exec(ctx, "s", api.ExecRequest{Shell: "id", IdempotencyKey: "k"})), "POST"+s+`/exec k {"shell":"id"}`)
	check(c.Input(ctx, "s", "p", iotest.OneByteReader(strings.NewReader("hi")), false), "POST"+s+"/processes/p/input?close=false hi")
	check(c.Input(ctx, "s", "p", nil, true), "POST"+s+"/processes/p/input?close=true")
	check(c.WriteFile(ctx, "s", "/a b", strings.NewReader("hi"), api.AsUser("u")), "PUT"+s+"/files?path=%2Fa+b&user=u hi")
	check(c.WriteArchive(ctx, "s", "/", strings.NewReader("hi"), api.AsUser("")), "PUT"+s+"/files/archive?path=%2F hi")
}

func TestNamesThatWouldAddressSomethingElse(t *testing.T) {
	c := serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("sent %s", r.RequestURI) })
	for _, name := range []string{"", ".", ".."} {
		if err := c.DeleteCheckpoint(t.Context(), "s", name); api.CodeOf(err) != api.CodeInvalidRequest {
			t.Errorf("%q: %v", name, err)
		}
	}
}

func TestNewClientRefusesBadURLs(t *testing.T) {
	for _, url := range []string{"", "localhost:7070", "127.0.0.1:7070", "ftp://host", "http://", "http://me:hunter2@host", "http://host?x"} {
		if _, err := api.NewClient(url, "key"); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", url, err)
		}
	}
}

func TestAnswersThatAreErrors(t *testing.T) {
	for name, test := range map[string]struct {
		handler http.HandlerFunc
		code    api.Code
		says    string
	}{
		"problem":   {func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeNoCapacity) }, api.CodeNoCapacity, "no"},
		"proxy":     {func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "<h1>Oops</h1>", http.StatusBadGateway) }, "", "502"},
		"redirect":  {http.RedirectHandler("/login", http.StatusFound).ServeHTTP, "", "/login"},
		"web page":  {func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "<html>") }, "", "check the URL"},
		"cut short": {func(w http.ResponseWriter, _ *http.Request) { write(w, 1); panic(http.ErrAbortHandler) }, "", "broke"},
	} {
		_, err := serve(t, test.handler).CreateSandbox(t.Context(), api.CreateRequest{})
		if err == nil || api.CodeOf(err) != test.code || !strings.Contains(err.Error(), test.says) {
			t.Errorf("%s: %v (code %q)", name, err, api.CodeOf(err))
		}
	}
}

func TestUnreachableNodeIsNotWaitedFor(t *testing.T) {
	server := httptest.NewServer(nil)
	server.Close()
	c, _ := api.NewClient(server.URL, "key")
	_, err := collect(c.ExecStream(t.Context(), "s", api.ExecRequest{}))
	if err == nil || !strings.HasPrefix(err.Error(), "cannot reach") || !strings.Contains(err.Error(), "kiln node") {
		t.Fatal(err)
	}
}

func TestSandboxesFollowsPages(t *testing.T) {
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("page") == "" {
			write(w, api.SandboxList{Sandboxes: []api.Sandbox{{ID: "a"}, {ID: "b"}}, NextPage: "2"})
		} else {
			write(w, api.SandboxList{Sandboxes: []api.Sandbox{{ID: r.FormValue("template")}}})
		}
	})
	all := c.Sandboxes(t.Context(), api.ListOptions{Template: "c"})
	for range 2 {
		got, err := collect(all)
		if err != nil || len(got) != 3 || got[0].ID+got[1].ID+got[2].ID != "abc" {
			t.Fatal(got, err)
		}
	}
}

func TestCancelEndsBlockedUpload(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	c := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		_, _ = io.Copy(io.Discard, r.Body)
	})
	silent, w := io.Pipe()
	defer w.Close()
	if err := c.Input(ctx, "s", "p", io.MultiReader(strings.NewReader("x"), silent), true); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestFailedUploadDoesNotLookWhole(t *testing.T) {
	c := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(r.Body); err == nil {
			t.Error("the node read a whole body")
		}
	})
	failure := errors.New("bad sector")
	if err := c.WriteFile(t.Context(), "s", "/f", io.MultiReader(strings.NewReader("x"), iotest.ErrReader(failure))); !errors.Is(err, failure) {
		t.Fatal(err)
	}
}

func TestBuildTemplate(t *testing.T) {
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		form, err := r.MultipartReader()
		if err != nil {
			t.Error(err)
			return
		}
		var events []any
		for part, err := form.NextPart(); !errors.Is(err, io.EOF); part, err = form.NextPart() {
			content, _ := io.ReadAll(part)
			events = append(events, api.BuildEvent{Log: part.FormName() + " " + strings.TrimSpace(string(content))})
		}
		write(w, append(events, api.BuildEvent{Template: &api.Template{Name: "t"}})...)
	})
	var log []string
	built, err := c.BuildTemplate(t.Context(), api.BuildRequest{Name: "t"}, strings.NewReader("layers"), func(l string) { log = append(log, l) })
	if err != nil || built.Name != "t" || !slices.Equal(log, []string{`request {"name":"t"}`, "image layers"}) {
		t.Fatal(built, log, err)
	}
}

func TestBuildWithoutTemplateFails(t *testing.T) {
	for code, last := range map[api.Code]api.BuildEvent{
		"":                  {Log: "booting"},
		api.CodeBuildFailed: {Error: api.Errorf(api.CodeBuildFailed, "no")},
	} {
		c := serve(t, func(w http.ResponseWriter, _ *http.Request) { write(w, last) })
		if _, err := c.BuildTemplate(t.Context(), api.BuildRequest{}, nil, nil); err == nil || api.CodeOf(err) != code {
			t.Errorf("want code %q: %v", code, err)
		}
	}
}
