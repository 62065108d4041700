package notify

import (
	"log/slog"
	"maps"
	"testing"

	"github.com/coreos/go-systemd/v22/journal"
)

func TestAttributesBecomeJournalFields(t *testing.T) {
	var messages []string
	log := slog.New(newJournalHandler(func(message string, priority journal.Priority, fields map[string]string) error {
		messages = append(messages, message)
		want := map[string]string{"SYSLOG_IDENTIFIER": "kiln", "KILN_SANDBOX": "s1", "KILN_VM_DATA_DIR": "a\nMESSAGE=b"}
		if priority != journal.PriWarning || !maps.Equal(fields, want) {
			t.Errorf("priority %d, fields %q", priority, fields)
		}
		return nil
	}, slog.LevelInfo)).With("sandbox", "s1").WithGroup("vm")
	log.Debug("unwanted")
	log.Warn("it failed", "data-dir", "a\nMESSAGE=b")
	if want := `it failed sandbox=s1 vm.data-dir="a\nMESSAGE=b"`; len(messages) != 1 || messages[0] != want {
		t.Errorf("got %q, want %q", messages, want)
	}
}
