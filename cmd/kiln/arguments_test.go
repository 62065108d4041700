package main

import (
	"strings"
	"testing"
)

const one, other = "abc00000000000000000node00", "abd00000000000000000node00"

// Taking the verbs from the usage lines covers those that are added.
func TestEveryIDMayBeShortened(t *testing.T) {
	lines := []string{"cp abc:/a -", "create --checkpoint abc:latest", "template build t --checkpoint abc:latest", "update abc --timeout 1", "egress check abc a.test"}
	for _, cmd := range verbs(newRoot()) {
		// ssh would replace this process.
		if placeholder(cmd, 0, 1) != "ID" || strings.Contains("update events port-forward ssh", cmd.Name()) {
			continue
		}
		line := strings.TrimPrefix(cmd.CommandPath(), "kiln") + " abc"
		if cmd.ValidateArgs([]string{"abc"}) != nil {
			line += " 80"
		}
		lines = append(lines, line)
	}
	if len(lines) < 20 {
		t.Fatalf("found only %q", lines)
	}
	for _, line := range lines {
		node := record(t)
		node.ids = []string{one, other}
		if _, output := kiln(t.Context(), line); !strings.Contains(node.last(), one) {
			t.Errorf("kiln %s sent %q: %s", line, node.last(), output)
		}
	}
}

func TestAnAmbiguousIDChangesNothing(t *testing.T) {
	node := record(t)
	node.ids = []string{one, other}
	if status, output := kiln(t.Context(), "rm abc ab"); status != 1 || node.last() != "" || !strings.Contains(output, other) {
		t.Errorf("status %d after %q: %s", status, node.last(), output)
	}
	if kiln(t.Context(), "egress check abc"); strings.Contains(node.last(), one) {
		t.Errorf("a destination was taken for an id: %s", node.last())
	}
}

func TestCompletion(t *testing.T) {
	record(t).ids = []string{one, other}
	for line, want := range map[string]string{
		"pause abc":            one + "\tbase, running\n:4\n",
		"rm " + one + " a":     other + "\tbase, running\n:4\n",
		"fork " + one + " a":   ":4\n",
		"host update a":        ":0\n",
		"ls --state p":         "running\npaused\nfailed\nunavailable\n:4\n",
		"exec " + one + " pyt": ":0\n",
	} {
		if _, output := kiln(t.Context(), "__complete "+line); !strings.HasPrefix(output, want) {
			t.Errorf("%s: got %q, want %q", line, output, want)
		}
	}
}

// A log outlives a tenant, so a verb that picks a tenant's lines must not act as it.
func TestTheTenantFlagDoesWhatItsHelpSays(t *testing.T) {
	t.Setenv("KILN_TENANT", "usual")
	seen := map[string]int{}
	for verbs := newRoot().Commands(); len(verbs) > 0; verbs = append(verbs[1:], verbs[0].Commands()...) {
		verb := verbs[0]
		flag := verb.Flag("tenant")
		if flag == nil {
			continue
		}
		want := "usual"
		if strings.HasPrefix(flag.Usage, "act as") {
			want = "named"
		}
		seen[want]++
		if err := flag.Value.Set("named"); err != nil || actingAs(verb) != want {
			t.Errorf("%s --tenant named acts as %q, %v", verb.CommandPath(), actingAs(verb), err)
		}
	}
	if len(seen) != 2 {
		t.Errorf("the verbs of each kind number %v", seen)
	}
}
