package project

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func load(t *testing.T, files map[string]string) (*Project, error) {
	dir := t.TempDir()
	for name, content := range files {
		name = filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return Load(t.Context(), "", []string{filepath.Join(dir, "app/compose.yaml")})
}

const shop = `services:
  a-worker: {image: built-here, environment: {PRICE: "$$5 ${WHO}"}, env_file: more.env}
  web:
    build: {context: ., args: {V: "1"}, secrets: [token]}
    image: built-here
    volumes: [./site:/site, ../shared:/shared, ./missing:/missing, ~/.ssh:/ssh, /var/run/docker.sock:/socket, data:/data]
  db: {image: "postgres:17", secrets: [password]}
  replica: {image: "postgres:17"}
  debug: {image: unused, profiles: [debug]}
volumes: {data: }
secrets: {token: {file: token.txt}, password: {environment: WHO}}
`

func TestAProjectRefersToNothingOnThisMachine(t *testing.T) {
	for form, text := range map[string]string{"plain": shop, "from Windows": "\ufeff" + strings.ReplaceAll(shop, "\n", "\r\n")} {
		p, err := load(t, map[string]string{
			"app/compose.yaml": text, "app/.env": "WHO=me\n", "app/more.env": "MORE=yes\n", "app/site/index": "", "app/token.txt": "", "shared/a": "",
		})
		if err != nil {
			t.Fatalf("%s: %v", form, err)
		}
		var file struct {
			Services map[string]struct {
				Image       string
				Environment map[string]string
				Volumes     []struct{ Source string }
			}
			Secrets map[string]struct{ File string }
		}
		if err := json.Unmarshal(p.Texts[api.ComposeFile], &file); err != nil {
			t.Fatal(err)
		}
		home, _ := os.UserHomeDir()
		for _, c := range []struct {
			got  any
			want string
		}{
			{[]any{len(p.Images), p.Images[0].Dockerfile.Args, slices.Collect(maps.Keys(p.Images[0].SecretFiles)), p.Images[1].Dockerfile.Text}, "[2 map[V:1] [token] FROM postgres:17]"},
			{slices.Sorted(maps.Keys(p.Files)), "[app/site shared]"},
			{file.Services["a-worker"], "{web-1 map[MORE:yes PRICE:$$5 me] []}"},
			{file.Services["web"].Volumes, "[{/compose/app/site} {/compose/shared} {/compose/app/missing} {" + home + "/.ssh} {/var/run/docker.sock} {data}]"},
			{[]any{len(file.Services), file.Services["replica"].Image, len(p.Notes)}, "[4 db-2 2]"},
			{[]any{file.Secrets, string(p.Texts[".kiln-secrets/password"])}, "[map[password:{/compose/.kiln-secrets/password}] me]"},
		} {
			if got := fmt.Sprint(c.got); got != c.want {
				t.Errorf("%s: got %s, want %s", form, got, c.want)
			}
		}
	}
}

func TestWhatCannotBeBuiltIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"services: {a: {imagee: x}}":                      "imagee",
		"services: {a: {build: 'https://a.test/r.git'}}":  "a folder on this machine",
		"services: {a: {image: \"x\\nRUN anything\"}}":    "not an image's name",
		"services: {a: {image: x, depends_on: [absent]}}": "absent",
	} {
		if _, err := load(t, map[string]string{"app/compose.yaml": text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", text, err, want)
		}
	}
}
