package secret

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func rule(host, header, value string) []api.HeaderRule {
	return []api.HeaderRule{{Host: host, Headers: map[string]string{header: value}}}
}

func TestARuleSetsHeadersWhateverTheGuestSends(t *testing.T) {
	eachProtocol(t, func(t *testing.T, o rigOptions) {
		seen := make(chan string, 1)
		o.unbound, o.rules = true, rule(host, "Authorization", "Bearer ${secret:TOKEN}")
		r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) {
			seen <- fmt.Sprint(r.Header["Authorization"])
			fmt.Fprint(w, r.Header.Get("Authorization"))
		})
		headers := []string{"Authorization", "mine", "Authorization", "mine too"}
		if !o.guestH2 {
			headers = append(headers, "Connection", "Authorization")
		}
		if got, saw := r.do(t, request(t, "/", nil, headers...)), <-seen; saw != "[Bearer "+value+"]" || got.body != "Bearer "+stars {
			t.Errorf("the server saw %s, and the guest %q", saw, got.body)
		}

		must(r.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: value, Hosts: []string{"elsewhere.test"}}))(t)
		moved := r.do(t, request(t, "/", nil))
		check(t, r.Delete(t.Context(), tenant, "TOKEN"))
		if gone := r.do(t, request(t, "/", nil)); moved.status != http.StatusForbidden || gone.status != http.StatusServiceUnavailable || r.requests.Load() != 1 {
			t.Errorf("a secret for other hosts gave %d, and a deleted one %d, after %d requests", moved.status, gone.status, r.requests.Load())
		}
	})
}

func TestRulesAreChecked(t *testing.T) {
	s := newService(t, Config{})
	s.set(t, value)
	must(s.Set(t.Context(), tenant, "FREE", api.SecretRequest{Value: value}))(t)
	if rules := must(s.checkRules(t.Context(), tenant, rule("*.Any.test.", "x-key", "${secret:FREE}")))(t); fmt.Sprint(rules) != "[{*.any.test map[X-Key:${secret:FREE}]}]" {
		t.Errorf("the rules are kept as %v", rules)
	}
	wantCode(t, "no such secret", failure(s.checkRules(t.Context(), tenant, rule(host, "A", "${secret:ABSENT}"))), api.CodeSecretNotFound)
	for what, rules := range map[string][]api.HeaderRule{
		"another host":        rule("other.test", "Authorization", "${secret:TOKEN}"),
		"a wider host":        rule("*."+host, "Authorization", "${secret:TOKEN}"),
		"another header":      rule(host, "X-Other", "${secret:TOKEN}"),
		"an address":          rule("203.0.113.1", "A", "b"),
		"the request's route": rule(host, "host", "b"),
		"two lines":           rule(host, "A", "b\r\nC: d"),
		"a long value":        rule(host, "A", strings.Repeat("b", maxRuleValue+1)),
		"two rules":           append(rule(host, "A", "b"), rule(strings.ToUpper(host), "C", "d")...),
	} {
		wantCode(t, what, failure(s.checkRules(t.Context(), tenant, rules)), api.CodeInvalidRequest)
	}
}

func TestTheClosestRuleHolds(t *testing.T) {
	var rules []api.HeaderRule
	for _, host := range []string{"*.b.a.test", "c.b.a.test", "*.a.test"} {
		rules = append(rules, rule(host, "By", host)...)
	}
	for host, want := range map[string]string{"c.b.a.test": "c.b.a.test", "d.c.b.a.test": "*.b.a.test", "b.a.test": "*.a.test", "a.test": "", "xa.test": ""} {
		if got := headersFor(rules, host)["By"]; got != want {
			t.Errorf("%s gets the rule %q, want %q", host, got, want)
		}
	}
}

func TestANarrowedSecretGoesOnlyIntoSomeRequests(t *testing.T) {
	for _, o := range []rigOptions{{}, {unbound: true, rules: rule(host, "Authorization", "${secret:TOKEN}")}} {
		r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header.Get("Authorization") == value) })
		must(r.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: value, Allow: []string{"POST /app.git/git-upload-pack"}}))(t)
		must(r.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: value}))(t) // which keeps the rules
		fetch, push := r.do(t, request(t, "/app.git/git-upload-pack", nil, "Authorization", standIn)), r.do(t, request(t, "/app.git/git-receive-pack", nil, "Authorization", standIn))
		if fetch.body != "true" || push.status != http.StatusForbidden || !strings.Contains(push.body, "POST /app.git/git-upload-pack") || r.requests.Load() != 1 || r.denied.Load() != 1 {
			t.Errorf("a fetch gave %+v, and a push %+v", fetch, push)
		}
		if plain := r.do(t, request(t, "/public", nil)); !o.unbound && plain.body != "false" {
			t.Errorf("a request with no placeholder gave %+v", plain)
		}
		for _, bad := range []string{"/a", "GET other.test/a"} {
			wantCode(t, bad, failure(r.Set(t.Context(), tenant, "TOKEN", api.SecretRequest{Value: value, Deny: []string{bad}})), api.CodeInvalidRequest)
		}
	}
}
