package test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fenced    = regexp.MustCompile("(?ms)^```.*?^```$")
	link      = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug = regexp.MustCompile(`[^a-z0-9 _-]`)
)

func prose(page string) string {
	text, _ := os.ReadFile(page)
	return fenced.ReplaceAllString(string(text), "")
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	top, _ := filepath.Glob("../docs/*.md")
	below, _ := filepath.Glob("../docs/*/*.md")
	linked, headings := map[string]bool{}, map[string][][]string{}
	for _, page := range slices.Concat(top, below, []string{"../README.md"}) {
		for _, match := range link.FindAllStringSubmatch(prose(page), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			linked[target] = linked[target] || page == "../README.md"
			names := func(title []string) bool {
				return strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-") == match[2]
			}
			if match[2] != "" && headings[target] == nil {
				headings[target] = heading.FindAllStringSubmatch(prose(target), -1)
			}
			if _, err := os.Stat(target); err != nil || match[2] != "" && !slices.ContainsFunc(headings[target], names) {
				t.Errorf("%s has a broken link: %s", page, match[0])
			}
		}
	}
	for _, page := range slices.Concat(top, below) {
		if !linked[page] {
			t.Errorf("the README does not lead to %s", page)
		}
	}
}
