package secret

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/secret/permit"
)

// A shorter value would be found by chance in replies, which masking would then spoil.
const minValue, maxValue = 8, 8 << 10

var defaultHeaders = []string{"Authorization", "X-Api-Key"}

var (
	namePattern     = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_-]{0,127}$`)
	variablePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,127}$`)
	// The last label starts with a letter, which rules out addresses.
	hostPattern = regexp.MustCompile(`^(\*\.[a-z0-9_-]{1,63}\.)?([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62}$`)
)

func checkName(name string) error {
	if !namePattern.MatchString(name) {
		// The name is not quoted, in case it is a value in the wrong place.
		return errors.New("a secret's name has up to 128 letters, digits, _ and -, and does not start with -")
	}
	return nil
}

// cleanValue drops what an editor or `echo` puts round a value.
func cleanValue(value string) (string, error) {
	value = strings.TrimSpace(strings.TrimPrefix(value, "\ufeff"))
	switch {
	case len(value) < minValue || len(value) > maxValue:
		return "", fmt.Errorf("a secret's value has %d to %d bytes", minValue, maxValue)
	case !httpguts.ValidHeaderFieldValue(value):
		return "", errors.New("a secret's value goes into a header, so it must be one line of UTF-8 with no control characters")
	}
	return value, nil
}

func cleanHosts(hosts []string) ([]string, error) {
	hosts = slices.Clone(hosts)
	for i, host := range hosts {
		if hosts[i] = plainHost(strings.TrimSpace(host)); len(host) > 253 || !hostPattern.MatchString(hosts[i]) {
			return nil, fmt.Errorf("%.80q is not a host; write a name like api.example.com or *.example.com, with no scheme, port, path or address", host)
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts), nil
}

func plainHost(host string) string { return strings.ToLower(strings.TrimSuffix(host, ".")) }

// goesTo reports whether the secret is bound to a host.
func (e *entry) goesTo(host string) bool { return coversAny(e.Hosts, host) }

func coversAny(patterns []string, host string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return covers(pattern, host) })
}

// covers reports whether a name or *.domain takes in host, which may be either too.
func covers(pattern, host string) bool {
	suffix, wild := strings.CutPrefix(pattern, "*")
	return host == pattern || wild && strings.HasSuffix(host, suffix)
}

// transportHeaders steer a request or its framing, or end at the node.
var transportHeaders = []string{
	"Accept-Encoding", "Connection", "Content-Length", "Expect", "Forwarded", "Host", "Keep-Alive", "Proxy-Authorization",
	"Te", "Trailer", "Transfer-Encoding", "Upgrade", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto",
}

func cleanHeaders(names []string) ([]string, error) {
	if len(names) == 0 {
		return defaultHeaders, nil
	}
	names = slices.Clone(names)
	for i, name := range names {
		names[i] = http.CanonicalHeaderKey(strings.TrimSpace(name))
		if !httpguts.ValidHeaderFieldName(names[i]) || len(name) > 64 {
			return nil, errors.New("give a header's name alone, like X-Api-Key, in up to 64 bytes")
		}
		if slices.Contains(transportHeaders, names[i]) {
			return nil, fmt.Errorf("the header %s cannot carry a secret", names[i])
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// checkPermits refuses a rule that is malformed, or that could never hold because of its host.
func checkPermits(hosts, allow, deny []string) error {
	for _, text := range slices.Concat(allow, deny) {
		rule, err := permit.Parse(text)
		if err != nil {
			return err
		}
		if rule.Host != "" && len(hosts) > 0 && !coversAny(hosts, rule.Host) {
			return fmt.Errorf("the rule %.80q is for a host that is not among the secret's, %s", text, strings.Join(hosts, " and "))
		}
	}
	return nil
}

func checkLabels(labels map[string]string) error {
	for key, value := range labels {
		if key == "" || len(key) > 128 || len(value) > 1024 {
			return fmt.Errorf("label %.40q: a key has 1 to 128 bytes, and a value up to 1024", key)
		}
	}
	return nil
}

// checkVaultRef admits only paths that no server could read as leading upwards.
func checkVaultRef(ref api.VaultRef) error {
	if len(ref.Path) > 512 || len(ref.Field) > 128 {
		return errors.New("a path in Vault has up to 512 bytes, and a field up to 128")
	}
	for name := range strings.SplitSeq(ref.Path, "/") {
		if !store.ValidName(name) {
			return fmt.Errorf("%.80q is not a path in Vault; join names of letters, digits, '.', '_' and '-' by slashes, and start none with a dot", ref.Path)
		}
	}
	return nil
}
