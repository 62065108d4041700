package sim

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testimage"
)

// An sdkBuild makes the calls that E2B's SDKs do for a template with one COPY.
type sdkBuild struct {
	builder
	name, id, note string
	link           string
	log            []string
}

type sdkAnswer struct {
	BuildID, URL, Status, Message string
	Present                       bool
	LogEntries                    []struct{ Message string }
	Reason                        struct{ Message string }
	RetryAfter                    string
}

func (b builder) callSDK(want int, method, path, body string) (answer sdkAnswer) {
	b.t.Helper()
	request, err := http.NewRequestWithContext(b.ctx(), method, "http://"+b.hosts[0].port(7070)+path, strings.NewReader(body))
	b.must(err)
	if method != http.MethodPut {
		request.Header.Set("X-API-Key", b.key)
	}
	response, err := b.http.RoundTrip(request)
	b.must(err)
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	if response.StatusCode != want {
		b.failf("%s %s: %s %s", method, path, response.Status, content)
	}
	_ = json.Unmarshal(content, &answer)
	answer.RetryAfter = response.Header.Get("Retry-After")
	return answer
}

// sdkBuilder has a template base to build on.
func (w *world) sdkBuilder(name string) builder {
	b := w.builder(name)
	w.must(b.build(w.ctx(), copying(api.DefaultTemplate), "").err)
	return b
}

func (b builder) announce(name, note string) *sdkBuild {
	s := &sdkBuild{builder: b, name: name, note: note, id: b.callSDK(202, "POST", "/v3/templates", fmt.Sprintf(`{"name": %q}`, name)).BuildID}
	if offer := b.callSDK(201, "GET", "/templates/"+name+"/files/"+s.hash(), ""); !offer.Present {
		s.link = strings.TrimPrefix(offer.URL, "http://"+b.hosts[0].port(7070))
	}
	return s
}

func (s *sdkBuild) hash() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s.note))) }

func (s *sdkBuild) path() string { return "/templates/" + s.name + "/builds/" + s.id }

func (s *sdkBuild) upload() *sdkBuild {
	if s.link != "" {
		s.callSDK(200, "PUT", s.link, string(testimage.Layer{testimage.File("note", s.note)}.Tar(s.t)))
	}
	return s
}

func (s *sdkBuild) start() *sdkBuild {
	s.callSDK(202, "POST", "/v2"+s.path(), fmt.Sprintf(`{"fromTemplate": "base", "steps": [{"type": "COPY", "args": ["note", "/", "0"], "filesHash": %q}]}`, s.hash()))
	return s
}

func (s *sdkBuild) poll() sdkAnswer {
	answer := s.callSDK(200, "GET", fmt.Sprint(s.path(), "/status?logsOffset=", len(s.log)), "")
	for _, entry := range answer.LogEntries {
		s.log = append(s.log, entry.Message)
	}
	return answer
}

// wait returns the last status, with any reason.
func (s *sdkBuild) wait() string {
	for deadline := time.Now().Add(2 * time.Hour); ; time.Sleep(time.Second) {
		if answer := s.poll(); answer.Status != "building" && answer.Status != "waiting" || time.Now().After(deadline) {
			return strings.TrimSpace(answer.Status + " " + answer.Reason.Message)
		}
	}
}

func (s *sdkBuild) wantReady() {
	s.t.Helper()
	if status := s.wait(); status != "ready" {
		s.failf("the build of %s ended as %s: %q", s.name, status, s.log)
	}
	if _, err := s.GetTemplate(s.ctx(), s.name+":"+s.id); err != nil {
		s.failf("%v", err)
	}
}

func TestFiftyEqualBuildsOfE2BAreOne(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		b := w.sdkBuilder("acme")
		before := w.bakes()
		for range 2 {
			all := atOnce(50, func(int) *sdkBuild { return b.announce("web", "same") })
			atOnce(len(all), func(i int) bool {
				all[i].upload().start().wantReady()
				return true
			})
			if builds, err := b.ListBuilds(w.ctx(), "web"); err != nil || len(builds) != 1 || len(builds[0].Tags) != 51 || w.bakes() != before+1 {
				w.failf("%d bakes made the builds %+v: %v", w.bakes()-before, builds, err)
			}
			w.wantNothingOfBuilds()
			// The second fifty find the node full.
			_, _ = b.CreateSandbox(w.ctx(), api.CreateRequest{Template: "web"})
			time.Sleep(time.Second)
		}
		activity, err := b.Activity(w.ctx())
		if w.must(err); len(activity.Builds) != 100 {
			w.failf("/v1 lists %d builds", len(activity.Builds))
		}
	})
}

func TestBuildsOfE2BOutliveTheNode(t *testing.T) {
	for name, end := range map[string]func(*host){"stop": (*host).stop, "crash": (*host).crash, "power cut": (*host).cutPower} {
		t.Run(name, func(t *testing.T) {
			simulate(t, lonePrivate, 1, func(w *world) {
				w.admitCPUs(1)
				h, b := w.hosts[0], w.sdkBuilder("acme")
				done := b.announce("done", "1").upload().start()
				done.wantReady()
				failed := b.announce("failed", "2")
				failed.callSDK(200, "PUT", failed.link, "this is no archive, nor anything like one")
				reason := failed.start().wait()
				announced, uploaded := b.announce("announced", "3"), b.announce("uploaded", "4").upload()
				working := b.announce("working", "5").upload().start()
				time.Sleep(500 * time.Millisecond)
				waiting := b.announce("waiting", "6").upload().start()
				time.Sleep(500 * time.Millisecond)
				if got := fmt.Sprintln(announced.poll().Status, working.poll().Status, waiting.poll().Status); got != "waiting building waiting\n" {
					w.failf("before the restart they are %s", got)
				}

				end(h)
				h.start()
				w.awaitReady()
				log := done.log
				done.log = nil
				if done.wantReady(); len(log) == 0 || fmt.Sprint(done.log) != fmt.Sprint(log) {
					w.failf("the log was %q, and is %q", log, done.log)
				}
				if again := failed.wait(); !strings.HasPrefix(reason, "error ") || again != reason {
					w.failf("the failure was %q, and is %q", reason, again)
				}
				for _, s := range []*sdkBuild{announced.upload().start(), uploaded.start(), working, waiting} {
					s.wantReady()
				}
				if log := strings.Join(working.log, "\n"); name != "power cut" && (strings.Count(log, "Booting") != 2 || !strings.Contains(log, "restarted")) {
					w.failf("its poller has seen:\n%s", log)
				}
				w.wantNothingOfBuilds()
			})
		})
	}
}

func TestAWaitingBuildOfE2BKeepsItsParent(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		b := w.sdkBuilder("acme")
		id := w.create(w.hosts[0], api.CreateRequest{})
		s := b.announce("web", "").upload().start()
		time.Sleep(time.Second)
		w.must(b.UntagTemplate(w.ctx(), api.DefaultTemplate, api.DefaultTag))
		w.must(w.hosts[0].api().DeleteSandbox(w.ctx(), id))
		s.wantReady()
	})
}

// holds lists the files in the first host's data folder that have some text.
func (w *world) holds(text string) (paths []string) {
	w.must(filepath.WalkDir(w.hosts[0].disk.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(text)) {
				paths = append(paths, path)
			}
		}
		return nil
	}))
	return paths
}

func TestABuildOfE2BEndsWithItsKeyAndGoesWithItsTenant(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		h, b := w.hosts[0], w.sdkBuilder("acme")
		w.create(h, api.CreateRequest{})
		s := b.announce("private-name", "private note").upload().start()
		if paths := w.holds(b.key); len(paths) > 0 {
			w.failf("the key is in %v", paths)
		}
		h.stop()
		h.start()
		w.awaitReady()
		keys, err := h.api().AsTenant("acme").ListKeys(w.ctx())
		w.must(err)
		w.must(h.api().AsTenant("acme").RevokeKey(w.ctx(), keys[0].ID))
		made, err := h.api().AsTenant("acme").CreateKey(w.ctx(), api.CreateKeyRequest{})
		w.must(err)
		s.key = made.Secret
		if status := s.wait(); !strings.HasPrefix(status, "error") || !strings.Contains(status, "revoked") {
			w.failf("the build ended as %s", status)
		}

		w.must(h.api().DeleteTenant(w.ctx(), "acme"))
		w.eventually("the tenant's files to go", time.Minute, func() error {
			if paths := append(w.holds("private note"), w.holds(s.id)...); len(paths) > 0 {
				return fmt.Errorf("%v are left", paths)
			}
			return nil
		})
		w.builder("acme").callSDK(403, "PUT", s.link, "for the next tenant of that name")
	})
}

func TestAnnouncedBuildsOfE2BAreBoundedAndExpire(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		noisy, quiet := w.builder("noisy"), w.sdkBuilder("quiet")
		first := noisy.announce("web", "")
		for range 767 {
			noisy.callSDK(202, "POST", "/v3/templates", `{"name": "web"}`)
		}
		if refusal := noisy.callSDK(429, "POST", "/v3/templates", `{"name": "web"}`); refusal.RetryAfter == "" || !strings.Contains(refusal.Message, "maximum number of concurrent") {
			w.failf("the refusal is %+v", refusal)
		}
		quiet.announce("web", "").upload().start().wantReady()
		time.Sleep(62 * time.Minute)
		if status := first.wait(); !strings.Contains(status, "steps have not come") {
			w.failf("an abandoned build is %s", status)
		}
		noisy.announce("web", "")
	})
}
