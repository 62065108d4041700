package hostdisk

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/size"
)

// A Rule picks a disk in words that suit a whole rack, such as
// "transport=nvme, size>=1T, largest".
type Rule struct {
	text  string
	tests []func(Disk) bool
	order int64 // -1 for the largest, 1 for the smallest, 0 if only one may match
}

var errNoMatch = errors.New("no disk matches")

// ParseRule reads terms that are separated by commas.
func ParseRule(text string) (Rule, error) {
	r := Rule{text: text}
	for term := range strings.SplitSeq(text, ",") {
		if err := r.add(strings.TrimSpace(term)); err != nil {
			return Rule{}, fmt.Errorf("disk rule %q: %w", text, err)
		}
	}
	return r, nil
}

func (r *Rule) add(term string) error {
	key, value, _ := strings.Cut(term, "=")
	key, value = strings.ReplaceAll(key, " ", ""), strings.TrimSpace(value)
	field := map[string]func(Disk) string{
		"model":     func(d Disk) string { return d.Model },
		"serial":    func(d Disk) string { return d.Serial },
		"transport": func(d Disk) string { return d.Transport },
	}[key]
	switch order := map[string]int64{"largest": -1, "smallest": 1}[term]; {
	case order != 0 && r.order != 0:
		return errors.New("say largest or smallest only once")
	case order != 0:
		r.order = order
	case strings.HasPrefix(term, "/dev/"):
		r.tests = append(r.tests, func(d Disk) bool {
			target, _ := filepath.EvalSymlinks(term)
			return d.Path == cmp.Or(target, term)
		})
	case key == "size>" || key == "size<":
		bound, err := size.Parse(value)
		if err != nil {
			return err
		}
		r.tests = append(r.tests, func(d Disk) bool { return d.Size == bound || d.Size > bound == (key == "size>") })
	case field != nil && value != "":
		pattern := strings.ToLower(value)
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("%q is not a pattern; use * and ?", value)
		}
		r.tests = append(r.tests, func(d Disk) bool {
			matched, _ := path.Match(pattern, strings.ToLower(strings.TrimSpace(field(d))))
			return matched
		})
	default:
		return fmt.Errorf("%q is not a term; use /dev/NAME, model=, serial=, transport=, size>=, size<=, largest or smallest", term)
	}
	return nil
}

func (r Rule) matches(d Disk) bool {
	return !slices.ContainsFunc(r.tests, func(test func(Disk) bool) bool { return !test(d) })
}

// Ranks reports whether the rule says largest or smallest.
func (r Rule) Ranks() bool { return r.order != 0 }

// choose returns so many disks, or for zero all that match, which must be several. Serial
// numbers settle a tie, because device names change between boots.
func (r Rule) choose(disks []Disk, count int) ([]Disk, error) {
	found := filter(disks, r.matches)
	if count == 0 {
		count = max(len(found), 2)
	}
	switch {
	case len(found) == 0:
		return nil, fmt.Errorf("%w %q; there are: %s", errNoMatch, r.text, describe(disks))
	case len(found) < count:
		return nil, fmt.Errorf("%w %q but %s, and it takes %d", errNoMatch, r.text, describe(found), count)
	case len(found) > count && !r.Ranks():
		return nil, fmt.Errorf("%q matches several disks; narrow it to %d, or add largest or smallest: %s", r.text, count, describe(found))
	}
	slices.SortFunc(found, func(a, b Disk) int {
		return cmp.Or(cmp.Compare(r.order*a.Size, r.order*b.Size), cmp.Compare(a.Serial, b.Serial), cmp.Compare(a.Path, b.Path))
	})
	return found[:count], nil
}
