// Package permit narrows a secret to some methods and paths.
//
// Servers differ in how they read a path. So a rule that allows must match it as it is written,
// a rule that denies matches its loosest reading, and what could lead upwards is refused.
package permit

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const maxRule, maxPath = 512, 8 << 10

// A Rule is written METHOD[,METHOD]... [HOST]/PATH.
type Rule struct {
	// Host is empty for any.
	Host    string
	methods []string
	path    string
}

var ruleForm = regexp.MustCompile(`^(\*|[A-Za-z-]+(?:\s*,\s*[A-Za-z-]+)*)\s+([A-Za-z0-9._-]*)(/[^\s?#\[\]\\]*)$`)

// Parse reads a rule.
func Parse(text string) (Rule, error) {
	parts := ruleForm.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil || len(text) > maxRule {
		return Rule{}, fmt.Errorf("%.80q is not a rule; write methods and a path like \"GET,POST api.example.com/repos/a/**\", with no scheme, port or query, in up to %d bytes", text, maxRule)
	}
	if _, err := loosely(parts[3]); err != nil {
		return Rule{}, fmt.Errorf("the rule %.80q: %w", text, err)
	}
	methods := strings.Fields(strings.ToUpper(strings.ReplaceAll(parts[1], ",", " ")))
	return Rule{Host: strings.ToLower(strings.TrimSuffix(parts[2], ".")), methods: methods, path: parts[3]}, nil
}

// overrides are the headers by which some servers let a client name another method or path.
var overrides = []string{"x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"}

// Check returns why a request to a host is not permitted, naming the rule. With no rules, all are.
func Check(allow, deny []string, host string, r *http.Request) error {
	if len(allow)+len(deny) == 0 {
		return nil
	}
	method, written := r.Method, pathOf(r)
	if r.Header["Upgrade"] != nil && method == http.MethodGet {
		method = "WEBSOCKET" // which is a GET that can write
	}
	asked := fmt.Sprintf("%.20s %s%.200s", method, host, written)
	loose, err := loosely(written)
	if err == nil {
		err = checkOverrides(r)
	}
	if err != nil {
		return fmt.Errorf("%s cannot be held to its rules: %w", asked, err)
	}
	for _, text := range deny {
		rule, err := Parse(text)
		applies := rule.isFor(method, host) || rule.isFor(strings.ToUpper(r.Method), host)
		if pattern, _ := loosely(rule.path); err != nil || applies && match(pattern, loose) {
			return fmt.Errorf("%s is denied by the rule %q", asked, text)
		}
	}
	for _, text := range allow {
		if rule, err := Parse(text); err == nil && rule.isFor(method, host) && match(strictly(rule.path), strictly(written)) {
			return nil
		}
	}
	if len(allow) > 0 {
		return fmt.Errorf("%s is allowed by none of the rules %q", asked, allow)
	}
	return nil
}

// pathOf returns the path as the server will get it.
func pathOf(r *http.Request) string {
	if written, _, _ := strings.Cut(r.RequestURI, "?"); strings.HasPrefix(written, "/") {
		return written
	}
	return r.URL.EscapedPath()
}

func checkOverrides(r *http.Request) error {
	if r.Header["Upgrade"] != nil && r.Method != http.MethodGet {
		return errors.New("it asks for an upgrade, and is no GET")
	}
	for name := range r.Header {
		if slices.Contains(overrides, strings.ToLower(strings.ReplaceAll(name, "_", "-"))) {
			return fmt.Errorf("it has the header %s", name)
		}
	}
	for pair := range strings.FieldsFuncSeq(r.URL.RawQuery, func(c rune) bool { return c == '&' || c == ';' }) {
		name, _, _ := strings.Cut(pair, "=")
		if name, _ = url.QueryUnescape(name); strings.EqualFold(name, "_method") || strings.EqualFold(name, "$httpMethod") {
			return fmt.Errorf("its query has %s", name)
		}
	}
	return nil
}

func (r Rule) isFor(method, host string) bool {
	named := func(m string) bool {
		return m == "*" || m == method || m == http.MethodGet && method == http.MethodHead
	}
	return (r.Host == "" || r.Host == host) && slices.ContainsFunc(r.methods, named)
}

// strictly splits a path at the slashes that are written as such.
func strictly(written string) []string {
	segments := strings.Split(strings.TrimSuffix(written, "/"), "/")[1:]
	for i, segment := range segments {
		segments[i], _ = url.PathUnescape(segment) // loosely has seen any error
	}
	return segments
}

// loosely reads a path as the most lenient server would: decoded twice, split at backslashes
// too, and without case, parameters or empty segments.
func loosely(written string) (segments []string, err error) {
	decoded, err := url.PathUnescape(written)
	if twice, err := url.PathUnescape(decoded); err == nil {
		decoded = twice
	}
	switch {
	case len(written) > maxPath:
		return nil, fmt.Errorf("its path is longer than %d bytes", maxPath)
	case err != nil, strings.Contains(written, "#"), strings.ContainsFunc(decoded, unicode.IsControl):
		return nil, errors.New("its path has a bad escape, a # or a control character")
	}
	for segment := range strings.FieldsFuncSeq(strings.ToLower(decoded), func(c rune) bool { return c == '/' || c == '\\' }) {
		segment, _, _ = strings.Cut(segment, ";")
		switch segment = strings.TrimSpace(segment); segment {
		case ".", "..":
			return nil, errors.New("its path has a segment of dots")
		case "":
		default:
			segments = append(segments, segment)
		}
	}
	return segments, nil
}

// match takes ** for any number of segments, and * for any part of one that has no slash.
func match(pattern, segments []string) bool {
	p, s, star, resume := 0, 0, -1, 0
	for s < len(segments) {
		switch {
		case p < len(pattern) && pattern[p] == "**":
			star, resume, p = p, s, p+1
		case p < len(pattern) && matchSegment(pattern[p], segments[s]):
			p, s = p+1, s+1
		case star >= 0:
			resume++
			p, s = star+1, resume
		default:
			return false
		}
	}
	return !slices.ContainsFunc(pattern[p:], func(rest string) bool { return rest != "**" })
}

func matchSegment(pattern, segment string) bool {
	matches, _ := path.Match(pattern, segment)
	return pattern == segment || matches && segment != "" && !strings.Contains(segment, `\`)
}
