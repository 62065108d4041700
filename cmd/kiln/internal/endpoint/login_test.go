package endpoint

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

func TestALoginIsOnlyForItsOwnNode(t *testing.T) {
	home := t.TempDir()
	with := func(name, value string) func(string) string {
		return func(asked string) string { return map[string]string{"HOME": home, name: value}[asked] }
	}
	want := func(name, value, text string) {
		t.Helper()
		found, err := Find(with(name, value), []string{"node"}, func(string) (string, string, string, error) { return "http://local", "admin", "", nil })
		if got := fmt.Sprint(found, err); !strings.Contains(got, text) {
			t.Errorf("with %s=%s got %s, want %s", name, value, got, text)
		}
	}
	save := func(life time.Duration) {
		err := SaveLogin(with("", ""), Login{Endpoint{URL: "https://far", Key: "mine", CAFile: "/ca"}, time.Now().Add(life)})
		if info, statErr := os.Stat(loginFile(with("", ""))); cmp.Or(err, statErr) != nil || info.Mode().Perm() != 0o600 {
			t.Fatal(err, statErr, info)
		}
	}
	save(time.Hour)
	want("", "", "{https://far mine /ca }")
	want("KILN_URL", "https://far/", "{https://far mine /ca }")
	want("KILN_URL", "https://other", "KILN_API_KEY is not")
	want("KILN_API_KEY", "given", "{http://local given")
	want("KILN_DATA_DIR", "node", "{http://local admin")
	save(-time.Hour)
	want("", "", "has expired")
	for url, text := range map[string]string{"": "{https://far  /ca }", "https://other/": "{https://other   }"} {
		if target, err := ForLogin(with("", ""), url); fmt.Sprint(target) != text || err != nil {
			t.Errorf("a login to %q goes to %v: %v", url, target, err)
		}
	}
	if err := ForgetLogin(with("", "")); err != nil {
		t.Fatal(err)
	}
	want("", "", "{http://local admin")
}
