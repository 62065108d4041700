package account

import (
	"errors"
	"os"
	"reflect"
	"syscall"
	"testing"
)

func save(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestLookup(t *testing.T) {
	etc := t.TempDir()
	save(t, etc+"/passwd", "\ufeffroot:x:0:0::/root:/bin/sh\r\n\r\n#old:x:7:7::/:\nnonsense\nann:x:1000:100::/home/ann\r\n")
	save(t, etc+"/group", "users:x:100:ann\r\ndocker:x:999:bob,ann\r\nother:x:5:anna\n")
	db := Open(etc)
	db.SetDefaults(Defaults{User: "ann"})
	ann := User{"ann", 1000, 100, []uint32{100, 999}, "/home/ann"}
	for spec, want := range map[string]User{
		"": ann, "ann": ann, "1000": ann, "ann:": ann,
		"ann:other": {"ann", 1000, 5, []uint32{5}, "/home/ann"},
		"7":         {"7", 7, 0, []uint32{0}, "/"},
		"7:8":       {"7", 7, 8, []uint32{8}, "/"},
		":docker":   {"root", 0, 999, []uint32{999}, "/root"},
	} {
		if got, err := db.Lookup(spec); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q: %+v, %v; want %+v", spec, got, err, want)
		}
	}
	for _, spec := range []string{"bob", "ann:nobody", "-1", "4294967295", "#old"} {
		if _, err := db.Lookup(spec); !errors.Is(err, ErrUnknown) {
			t.Errorf("%q: %v", spec, err)
		}
	}
	save(t, etc+"/passwd", "bob:x:1001:100::/home/bob:\n")
	if got, err := db.Lookup("bob"); err != nil || got.UID != 1001 {
		t.Errorf("a user added later: %+v, %v", got, err)
	}
}

func TestRootNeedsNoFiles(t *testing.T) {
	etc := t.TempDir()
	if err := syscall.Mkfifo(etc+"/passwd", 0o644); err != nil {
		t.Fatal(err)
	}
	for _, spec := range []string{"", "root", "0", "root:root"} {
		if got, err := Open(etc).Lookup(spec); err != nil || got.Name != "root" || got.Home != "/root" {
			t.Errorf("%q: %+v, %v", spec, got, err)
		}
	}
}
