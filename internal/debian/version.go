package debian

import (
	"cmp"
	"strings"
)

// compareVersions orders two package versions by the rules of deb-version(7).
func compareVersions(a, b string) int {
	x, y := splitVersion(a), splitVersion(b)
	return cmp.Or(comparePart(x[0], y[0]), comparePart(x[1], y[1]), comparePart(x[2], y[2]))
}

// splitVersion returns the epoch, the upstream version and the revision.
func splitVersion(v string) (parts [3]string) {
	if epoch, rest, ok := strings.Cut(v, ":"); ok {
		parts[0], v = epoch, rest
	}
	if i := strings.LastIndexByte(v, '-'); i >= 0 {
		v, parts[2] = v[:i], v[i+1:]
	}
	parts[1] = v
	return parts
}

// comparePart compares runs of text and runs of digits in turn.
func comparePart(a, b string) int {
	for a != "" || b != "" {
		for weight(a) != 0 || weight(b) != 0 {
			if c := cmp.Compare(weight(a), weight(b)); c != 0 {
				return c
			}
			a, b = a[1:], b[1:]
		}
		var x, y string
		x, a = cutNumber(a)
		y, b = cutNumber(b)
		if c := cmp.Or(cmp.Compare(len(x), len(y)), cmp.Compare(x, y)); c != 0 {
			return c
		}
	}
	return 0
}

// weight ranks the first character of s: a tilde, then the end of the text run,
// then letters, then all else.
func weight(s string) int {
	switch {
	case s == "" || '0' <= s[0] && s[0] <= '9':
		return 0
	case s[0] == '~':
		return -1
	case 'a' <= s[0] && s[0] <= 'z' || 'A' <= s[0] && s[0] <= 'Z':
		return int(s[0])
	}
	return int(s[0]) + 256
}

func cutNumber(s string) (number, rest string) {
	rest = strings.TrimLeft(s, "0123456789")
	return strings.TrimLeft(s[:len(s)-len(rest)], "0"), rest
}
