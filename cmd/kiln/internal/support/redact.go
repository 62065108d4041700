package support

import (
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/internal/tomlfile"
)

const removed = "REMOVED"

// secretKeys are the settings that hold a secret, or may among a command's arguments.
var secretKeys = []string{"access_key", "secret_key", "operator_key_sha256", "command"}

// secretVariables are those that Kiln reads a secret from.
var secretVariables = []string{"KILN_API_KEY", "KILN_CLUSTER_SECRET", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "VAULT_TOKEN", "AZURE_CLIENT_SECRET"}

var (
	// secretForms are Kiln's keys and tokens, age identities, Vault's tokens and PEM keys.
	secretForms = regexp.MustCompile(credential.Any.String() + `|(?s)AGE-SECRET-KEY-[0-9A-Z-]+|hv[sb]\.[\w-]{20,}|-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----`)
	urlLogin    = regexp.MustCompile(`://[^/\s"']+@`)
	urlQuery    = regexp.MustCompile(`(https?://[^?\s"']+\?)(?:[^\s"'\\]|\\u0026)+`)
)

// A redactor removes secrets by their form, and by value those that it has met.
type redactor struct{ values []string }

func (r *redactor) learn(text string) {
	for _, value := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		if len(value) >= 8 { // a shorter one would match innocent text
			r.values = append(r.values, value)
		}
	}
}

func (r *redactor) text(text string) string {
	slices.SortFunc(r.values, func(a, b string) int { return len(b) - len(a) })
	for _, value := range r.values {
		text = strings.ReplaceAll(text, value, removed)
	}
	text = urlLogin.ReplaceAllString(secretForms.ReplaceAllString(text, removed), "://"+removed+"@")
	return urlQuery.ReplaceAllString(text, "${1}"+removed)
}

// config writes the settings anew, so that comments go too. The file must have been
// accepted by the node, or a secret could stand under a mistyped key.
func (r *redactor) config(content []byte) ([]byte, error) {
	var settings map[string]any
	if err := tomlfile.Decode("the configuration", content, &settings, ""); err != nil {
		return nil, err
	}
	r.table(settings)
	return toml.Marshal(settings)
}

func (r *redactor) table(table map[string]any) {
	for key, value := range table {
		if inner, ok := value.(map[string]any); ok {
			r.table(inner)
		} else if slices.Contains(secretKeys, key) {
			text, _ := value.(string)
			r.learn(text)
			table[key] = removed
		}
	}
}
