package sysinit

import (
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestEtcOfHostileImages(t *testing.T) {
	each := func(etc string, do func(path string) error) error {
		return errors.Join(os.Mkdir(etc, 0o755), do(etc+"/hosts"), do(etc+"/hostname"), do(etc+"/resolv.conf"))
	}
	for name, prepare := range map[string]func(etc, victim string) error{
		"no etc":        func(string, string) error { return nil },
		"etc is a file": func(etc, _ string) error { return os.WriteFile(etc, nil, 0o644) },
		"etc is a loop": func(etc, _ string) error { return os.Symlink(etc, etc) },
		"etc is a link": func(etc, victim string) error { return os.Symlink(victim, etc) },
		"symbolic links": func(etc, victim string) error {
			return each(etc, func(p string) error { return os.Symlink(victim, p) })
		},
		"hard links": func(etc, victim string) error { return each(etc, func(p string) error { return os.Link(victim, p) }) },
		"folders": func(etc, _ string) error {
			return each(etc, func(p string) error { return os.MkdirAll(p+"/x", 0o755) })
		},
		"pipes": func(etc, _ string) error { return each(etc, func(p string) error { return unix.Mkfifo(p, 0o644) }) },
	} {
		dir := t.TempDir()
		etc, victim := dir+"/etc", dir+"/victim"
		if err := errors.Join(os.WriteFile(victim, []byte("intact"), 0o644), prepare(etc, victim), writeResolver(etc), writeHostname(etc, "box")); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		for path, want := range map[string]string{
			victim: "intact", etc + "/hostname": "box\n", etc + "/hosts": "127.0.0.1\tlocalhost\n", etc + "/resolv.conf": "nameserver 169.254.1.1\n",
		} {
			if got, err := os.ReadFile(path); err != nil || !strings.HasPrefix(string(got), want) {
				t.Errorf("%s: %s holds %q, %v", name, path, got, err)
			}
		}
	}
}

func TestRenamingKeepsTheUsersHosts(t *testing.T) {
	const theirs = "# mine\r\n127.0.0.1 localhost\r\n10.0.0.1 db"
	first := hosts([]byte(theirs), "a-long-first-name")
	got := string(hosts(append(first, "10.0.0.2 cache\n"...), "second"))
	if want := theirs + "\n10.0.0.2 cache\n127.0.1.1\tsecond\t" + hostsMark + "\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOnlyOutsideConnectionsAreDead(t *testing.T) {
	for pair, want := range map[string]bool{
		"169.254.1.2 192.0.2.1": true, "::ffff:169.254.1.2 ::ffff:169.254.1.1": true,
		"169.254.1.2 169.254.1.2": false, "169.254.1.2 0.0.0.0": false,
		"127.0.0.1 127.0.0.1": false, "::1 ::1": false, "172.17.0.1 172.17.0.2": false,
	} {
		s := make(socket, socketSize)
		for i, text := range strings.Fields(pair) {
			address := netip.MustParseAddr(text)
			copy(s[8+16*i:], address.AsSlice())
			if s[0] = unix.AF_INET6; address.Is4() {
				s[0] = unix.AF_INET
			}
		}
		if s.leadsOutside() != want {
			t.Errorf("%s: want %v", pair, want)
		}
	}
}
