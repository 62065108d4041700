// Package phase splits the time of one operation into named parts. The timer
// travels in the context, so code that runs without one pays only a lookup. In a request
// that is traced, each phase is also a span.
package phase

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"
)

// A Phase is one part of an operation.
type Phase struct {
	Name     string
	Duration time.Duration
}

// A List has an operation's phases in order. They neither overlap nor leave gaps.
type List []Phase

// A Timer is for steps that follow each other, not for concurrent ones.
type Timer struct {
	Phases List
	last   time.Time
	span   trace.Span // of the operation
}

type timerKey struct{}

// Start begins the first phase, unless ctx has a timer already.
func Start(ctx context.Context) (context.Context, *Timer) {
	if t, ok := ctx.Value(timerKey{}).(*Timer); ok {
		return ctx, t
	}
	t := &Timer{last: time.Now(), span: trace.SpanFromContext(ctx)}
	return context.WithValue(ctx, timerKey{}, t), t
}

// Whole keeps what runs under the returned context from ending phases of ctx.
func Whole(ctx context.Context) context.Context { return context.WithValue(ctx, timerKey{}, nil) }

// Carry gives ctx the timer of another context, if that has one.
func Carry(ctx, from context.Context) context.Context {
	return context.WithValue(ctx, timerKey{}, from.Value(timerKey{}))
}

// End names the time since the last phase ended, if ctx has a timer.
func End(ctx context.Context, name string) {
	if t, ok := ctx.Value(timerKey{}).(*Timer); ok {
		now := time.Now()
		if t.span.IsRecording() {
			_, span := t.span.TracerProvider().Tracer("kiln").Start(trace.ContextWithSpan(ctx, t.span), name, trace.WithTimestamp(t.last))
			span.End(trace.WithTimestamp(now))
		}
		t.Phases, t.last = append(t.Phases, Phase{name, now.Sub(t.last)}), now
	}
}

// Total is the time of all phases.
func (l List) Total() (total time.Duration) {
	for _, p := range l {
		total += p.Duration
	}
	return total
}

// String is the list as a Server-Timing header.
func (l List) String() string {
	entries := make([]string, len(l))
	for i, p := range l {
		entries[i] = fmt.Sprintf("%s;dur=%.3f", p.Name, p.Duration.Seconds()*1000)
	}
	return strings.Join(entries, ", ")
}

// Parse reads what String wrote, and skips whatever a proxy has added in another form.
func Parse(header string) (l List) {
	for entry := range strings.SplitSeq(header, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(entry), ";dur=")
		if ms, err := strconv.ParseFloat(value, 64); err == nil {
			l = append(l, Phase{name, time.Duration(ms * float64(time.Millisecond))})
		}
	}
	return l
}
