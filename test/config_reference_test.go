package test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
)

// commentsIn returns a package's comments on struct types, by TYPE, and on their fields, by TYPE.FIELD.
func commentsIn(t *testing.T, dir string) map[string]string {
	comments := map[string]string{}
	oneLine := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	files, _ := filepath.Glob(dir + "/*.go")
	for _, name := range files {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ParseComments)
		if err != nil {
			t.Fatal(err)
		}
		for _, declaration := range file.Decls {
			group, ok := declaration.(*ast.GenDecl)
			if !ok || group.Tok != token.TYPE {
				continue
			}
			spec := group.Specs[0].(*ast.TypeSpec)
			comments[spec.Name.Name] = oneLine(group.Doc.Text())
			for part := range ast.Preorder(spec) {
				if field, ok := part.(*ast.Field); ok && len(field.Names) > 0 {
					comments[spec.Name.Name+"."+field.Names[0].Name] = oneLine(field.Doc.Text() + field.Comment.Text())
				}
			}
		}
	}
	return comments
}

// describeValue returns a setting's type and default, or false if it is a table.
func describeValue(v reflect.Value) (kind, value string, ok bool) {
	switch typed := v.Interface().(type) {
	case node.Bytes:
		return "size", fmt.Sprintf("%q", size.Format(int64(typed))), true
	case node.Duration:
		text := strings.NewReplacer("m0s", "m", "h0m0s", "h").Replace(typed.String())
		if typed.Duration >= 48*time.Hour {
			text = fmt.Sprint(typed.Hours()/24, "d")
		}
		return "time", fmt.Sprintf("%q", text), true
	case string:
		return "text", fmt.Sprintf("%q", typed), true
	case bool:
		return "true or false", fmt.Sprint(typed), true
	case int, int64, float64:
		return "number", fmt.Sprint(typed), true
	case []string, []uint16:
		return "list", "", true
	case map[string]string:
		return "table of text", "", true
	}
	return "", "", false
}

func describeTable(t *testing.T, comments map[string]string, path string, v reflect.Value, about string) string {
	switch v.Kind() {
	case reflect.Slice:
		return strings.NewReplacer("`[", "`[[", "]`", "]]`").Replace(describeTable(t, comments, path, reflect.Zero(v.Type().Elem()), about))
	case reflect.Pointer:
		return describeTable(t, comments, path, reflect.Zero(v.Type().Elem()), about)
	case reflect.Map:
		return describeTable(t, comments, path+".NAME", reflect.Zero(v.Type().Elem()), about)
	}
	var rows, below string
	for field, value := range v.Fields() {
		key, comment := field.Tag.Get("toml"), comments[v.Type().Name()+"."+field.Name]
		switch kind, standard, ok := describeValue(value); {
		case key == "-":
		case !ok:
			below += describeTable(t, comments, strings.TrimPrefix(path+"."+key, "."), value, comment)
		case comment == "":
			t.Errorf("%s.%s has no comment", v.Type(), field.Name)
		case value.IsZero() || standard == "":
			rows += fmt.Sprintf("| `%s` | %s | | %s |\n", key, kind, comment)
		default:
			rows += fmt.Sprintf("| `%s` | %s | `%s` | %s |\n", key, kind, standard, comment)
		}
	}
	if rows == "" {
		return below
	}
	table := "\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + rows
	if path == "" {
		return table + below
	}
	purpose := strings.TrimPrefix(strings.TrimPrefix(comments[v.Type().Name()], v.Type().Name()+" "), "is ")
	purpose = strings.ToUpper(purpose[:1]) + purpose[1:]
	return fmt.Sprintf("\n## `[%s]`\n\n%s\n", path, strings.TrimSpace(purpose+" "+about)) + table + below
}

func TestGeneratedConfigReference(t *testing.T) {
	config := node.DefaultConfig()
	config.DataDir = "/var/lib/kiln"
	const head = "# The node's settings\n\n`make references` writes this page from the source. [configuration.md](../configuration.md) says how the file is read.\n"
	testenv.Generated(t, "../docs/reference/config.md", head+describeTable(t, commentsIn(t, "../node"), "", reflect.ValueOf(config), ""))
}
