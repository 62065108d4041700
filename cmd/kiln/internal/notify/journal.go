package notify

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"maps"
	"strings"
	"sync"

	"github.com/coreos/go-systemd/v22/journal"
)

// NewLog returns a logger that writes text to stderr, or entries with fields if
// standard error leads to the journal.
func NewLog(stderr io.Writer, level slog.Level) *slog.Logger {
	if connected, _ := journal.StderrIsJournalStream(); connected && journal.Enabled() {
		return slog.New(newJournalHandler(journal.Send, level))
	}
	return slog.New(slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: level}))
}

type sendFunc func(message string, priority journal.Priority, fields map[string]string) error

// journalHandler makes the attribute "sandbox" the field KILN_SANDBOX. It repeats
// the attributes in the message, which is all that journalctl shows unasked.
type journalHandler struct {
	send   sendFunc
	prefix string            // of field names
	fields map[string]string // from WithAttrs

	text slog.Handler // writes a record's attributes to line
	mu   *sync.Mutex  // guards line
	line *bytes.Buffer
}

func newJournalHandler(send sendFunc, level slog.Level) journalHandler {
	line := new(bytes.Buffer)
	text := slog.NewTextHandler(line, &slog.HandlerOptions{Level: level, ReplaceAttr: func(groups []string, a slog.Attr) slog.Attr {
		if groups == nil && (a.Key == slog.TimeKey || a.Key == slog.LevelKey || a.Key == slog.MessageKey) {
			return slog.Attr{}
		}
		return a
	}})
	return journalHandler{
		send: send, prefix: "KILN_", fields: map[string]string{"SYSLOG_IDENTIFIER": "kiln"},
		text: text, mu: new(sync.Mutex), line: line,
	}
}

func (h journalHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.text.Enabled(ctx, level)
}

func (h journalHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.text, h.fields = h.text.WithAttrs(attrs), maps.Clone(h.fields)
	for _, a := range attrs {
		addField(h.fields, h.prefix, a)
	}
	return h
}

func (h journalHandler) WithGroup(name string) slog.Handler {
	h.text, h.prefix = h.text.WithGroup(name), h.prefix+fieldName(name)+"_"
	return h
}

func (h journalHandler) Handle(ctx context.Context, r slog.Record) error {
	fields := maps.Clone(h.fields)
	for a := range r.Attrs {
		addField(fields, h.prefix, a)
	}
	h.mu.Lock()
	h.line.Reset()
	err := h.text.Handle(ctx, r)
	message := strings.TrimSpace(r.Message + " " + h.line.String())
	h.mu.Unlock()
	if err != nil {
		return err
	}
	return h.send(message, priorityOf(r.Level), fields)
}

func addField(fields map[string]string, prefix string, a slog.Attr) {
	value := a.Value.Resolve()
	if value.Kind() != slog.KindGroup {
		fields[prefix+fieldName(a.Key)] = value.String()
		return
	}
	for _, member := range value.Group() {
		addField(fields, prefix+fieldName(a.Key)+"_", member)
	}
}

func fieldName(key string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToUpper(key))
}

func priorityOf(level slog.Level) journal.Priority {
	switch {
	case level >= slog.LevelError:
		return journal.PriErr
	case level >= slog.LevelWarn:
		return journal.PriWarning
	case level >= slog.LevelInfo:
		return journal.PriInfo
	}
	return journal.PriDebug
}
