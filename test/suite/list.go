// Package suite finds the repository's tests, and shares them out among the processes
// that run them.
package suite

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
)

// A Test is a top-level test function.
type Test struct {
	Dir, Name string
	// Slow says that the test always calls testenv.Slow, itself or through functions.
	Slow bool
	// PartlySlow says that it may, as in one subtest. No tier runs all of such a test.
	PartlySlow bool
}

// A function is known as "package.Name" within its folder, and from others too unless
// it is in a test file. A method is known as ".Name".
type function struct {
	dir, name string
	inTest    bool
	always    []string // what it calls outside branches and closures
	ever      []string // all that it mentions
}

// List reads the tests from the source, in the order in which `go test` runs them.
func List(repository fs.FS) ([]Test, error) {
	var functions []function
	err := fs.WalkDir(repository, ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if slices.Contains([]string{".git", "dist", "testdata"}, entry.Name()) && entry.IsDir() {
			return fs.SkipDir
		}
		if !strings.HasSuffix(file, "_test.go") && !isSupport.MatchString(file) {
			return nil
		}
		source, err := fs.ReadFile(repository, file)
		if err != nil {
			return err
		}
		found, err := parse(file, source)
		functions = append(functions, found...)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the tests: %w", err)
	}
	always := reachSlow(functions, func(f function) []string { return f.always })
	ever := reachSlow(functions, func(f function) []string { return f.ever })
	var tests []Test
	for i, f := range functions {
		if pkg, name, _ := strings.Cut(f.name, "."); f.inTest && pkg != "" && isTest.MatchString(name) && name != "TestMain" {
			tests = append(tests, Test{Dir: f.dir, Name: name, Slow: always[i], PartlySlow: ever[i] && !always[i]})
		}
	}
	return tests, nil
}

var (
	isSupport = regexp.MustCompile(`(^|/)(test\w*|\w+test)/\w+\.go$`)
	isTest    = regexp.MustCompile(`^Test($|[^a-z])`)
)

func parse(file string, source []byte) (functions []function, err error) {
	tree, err := parser.ParseFile(token.NewFileSet(), file, source, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	nameOf := func(n ast.Node) string {
		switch n := n.(type) {
		case *ast.Ident:
			return tree.Name.Name + "." + n.Name
		case *ast.SelectorExpr:
			if pkg, ok := n.X.(*ast.Ident); ok {
				return pkg.Name + "." + n.Sel.Name
			}
		}
		return ""
	}
	for _, declaration := range tree.Decls {
		d, ok := declaration.(*ast.FuncDecl)
		if !ok || d.Body == nil {
			continue
		}
		f := function{dir: path.Dir(file), name: nameOf(d.Name), inTest: strings.HasSuffix(file, "_test.go")}
		if d.Recv != nil {
			f.name = "." + d.Name.Name
		}
		ast.Inspect(d.Body, func(n ast.Node) bool {
			if call, ok := n.(*ast.CallExpr); ok {
				f.always = append(f.always, nameOf(call.Fun))
			}
			switch n.(type) {
			case *ast.FuncLit, *ast.IfStmt, *ast.ForStmt, *ast.RangeStmt, *ast.SwitchStmt, *ast.TypeSwitchStmt, *ast.SelectStmt:
				return false
			}
			return true
		})
		for n := range ast.Preorder(d.Body) {
			f.ever = append(f.ever, nameOf(n))
			if selector, ok := n.(*ast.SelectorExpr); ok {
				f.ever = append(f.ever, "."+selector.Sel.Name)
			}
		}
		functions = append(functions, f)
	}
	return functions, nil
}

// reachSlow tells, for each function, whether its uses lead to testenv.Slow.
func reachSlow(functions []function, uses func(function) []string) []bool {
	type scoped struct{ dir, name string }
	slow, reaches := map[scoped]bool{{"", "testenv.Slow"}: true}, make([]bool, len(functions))
	for grew := true; grew; {
		grew = false
		for i, f := range functions {
			if reaches[i] || !slices.ContainsFunc(uses(f), func(name string) bool { return slow[scoped{"", name}] || slow[scoped{f.dir, name}] }) {
				continue
			}
			if !f.inTest {
				f.dir = ""
			}
			slow[scoped{f.dir, f.name}], reaches[i], grew = true, true, true
		}
	}
	return reaches
}

// Pick returns the tests whose names match run and, unless it is empty, not skip. It is
// an error if there are none.
func Pick(tests []Test, run, skip string) ([]Test, error) {
	wanted, err := regexp.Compile(run)
	if err != nil {
		return nil, err
	}
	unwanted, err := regexp.Compile(skip)
	if err != nil {
		return nil, err
	}
	tests = slices.DeleteFunc(slices.Clone(tests), func(t Test) bool {
		return !wanted.MatchString(t.Name) || skip != "" && unwanted.MatchString(t.Name)
	})
	if len(tests) == 0 {
		return nil, fmt.Errorf("%q picks no test; give a regular expression that matches a test's name", run)
	}
	return tests, nil
}

// Pattern is the value of -run for exactly these tests.
func Pattern(names ...string) string { return "^(" + strings.Join(names, "|") + ")$" }
