package ingress

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestTheSDKsCallsAreAudited(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set(api.RequestIDHeader, "the guest's")
		w.WriteHeader(http.StatusAccepted)
	})
	sum := sha256.Sum256([]byte("/a:read::" + token))
	link := "/files?path=/a&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	to := func(port, contentType string) []string {
		return []string{"E2b-Sandbox-Id: " + id, "E2b-Sandbox-Port: " + port, "X-Access-Token: " + token, "E2b-Traffic-Access-Token: " + token, "Content-Type: " + contentType}
	}
	const form = "--B\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/in/form\"\r\n\r\nprivate\r\n--B--\r\n"
	for _, c := range []struct {
		target, body string
		headers      []string
		want         string
	}{
		{"/process.Process/Start", "private", to("49983", "application/connect+json"), "49983 start-process  tenant sandbox-token 202"},
		{"/files?path=/a", "private", to("49983", "application/octet-stream"), "49983 write-file /a tenant sandbox-token 202"},
		{"/files", "\n\aprivate", to("49983", "application/octet-stream"), "49983 write-file  tenant sandbox-token 202"},
		{"/files", form, to("49983", "multipart/form-data; boundary=B"), "49983 write-file /in/form tenant sandbox-token 202"},
		{"/files?path=" + token, "", to("49983", ""), "49983 read-file KEY tenant sandbox-token 202"},
		{fileService + "Remove", `{"path":"/b"}`, to("49983", "application/json"), "49983 remove-file /b tenant sandbox-token 202"},
		{fileService + "Move", "\n\x02/c\x12\x02/d", to("49983", "application/proto"), "49983 move-file /c tenant sandbox-token 202"},
		{fileService + "WatchDir", "\x00\x00\x00\x00\x0d" + `{"path":"/e"}`, to("49983", "application/connect+json"), "49983 watch-files /e tenant sandbox-token 202"},
		{"/execute?private", "private", to("49999", "application/json"), "49999 run-code  tenant sandbox-token 202"},
		{"/contexts", "", to("049999", ""), "49999 other  tenant sandbox-token 202"},
		{link, "", nil, "49983 read-file /a tenant signed-link 202"},
		{link + "x", "", nil, "49983 read-file /a   401"},
		{"/files?path=/a", "", to("49983", "")[:2], "49983 read-file /a   401"},
		{"/execute", "", to("80", ""), ""},
	} {
		request := r.request(t, c.target, c.headers...)
		if c.body != "" {
			request.Method, request.Body = http.MethodPost, io.NopCloser(strings.NewReader(c.body))
		}
		response, err := r.Client().Do(request)
		must(t, err)
		response.Body.Close()
		var got []string
		for len(r.audited) > 0 {
			e := <-r.audited
			got = append(got, fmt.Sprintf("%d %s %s %s %s %d", e.Port, e.Operation, e.File, e.Tenant, e.Key, e.Status))
			if all := fmt.Sprint(e); strings.Contains(all, token) || strings.Contains(all, "private") || strings.Contains(all, "v1_") {
				t.Errorf("%s: the entry gives too much away: %s", c.target, all)
			}
			if !slices.Equal(response.Header.Values(api.RequestIDHeader), []string{e.Request}) || e.Client == "" || e.Tenant != "" && e.Sandbox != id {
				t.Errorf("%s: the entry is %+v, for the request %q", c.target, e, response.Header.Values(api.RequestIDHeader))
			}
		}
		if strings.Join(got, "; ") != c.want {
			t.Errorf("%s: the trail has %q, want %q", c.target, got, cmp.Or(c.want, "nothing"))
		}
	}
}
