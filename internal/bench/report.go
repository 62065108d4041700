package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// Report is the result of a run. Its JSON only ever gains fields.
type Report struct {
	Taken        time.Time    `json:"taken"`
	Version      string       `json:"version"`
	Platform     api.Platform `json:"platform"`
	Acceleration string       `json:"acceleration"`
	// The host's size is zero unless the key is an operator's.
	HostCPUs        int64     `json:"host_cpus,omitempty"`
	HostMemoryBytes int64     `json:"host_memory_bytes,omitempty"`
	Template        string    `json:"template"`
	Size            api.Size  `json:"size"`
	Measures        []Measure `json:"measures"`
	Idle            *Idle     `json:"idle,omitempty"`
	Density         *Density  `json:"density,omitempty"`
	Skipped         []string  `json:"skipped,omitempty"`
}

// A Measure is one kind of operation, in milliseconds. A name with a slash is a phase
// of the operation before the slash, as the node timed it.
type Measure struct {
	Name    string  `json:"name"`
	Samples int     `json:"samples"`
	P50     float64 `json:"p50_ms"`
	P90     float64 `json:"p90_ms"`
	P99     float64 `json:"p99_ms"`
	// Rate is the median of the rounds, in Unit.
	Rate float64 `json:"rate,omitempty"`
	Unit string  `json:"unit,omitempty"`
	// Failures are no samples. Error is the last one's.
	Failures int    `json:"failures,omitempty"`
	Error    string `json:"error,omitempty"`
}

// Idle is what a sandbox that does nothing costs the host.
type Idle struct {
	Sandboxes int     `json:"sandboxes"`
	Seconds   float64 `json:"seconds"`
	BytesEach int64   `json:"bytes_each"`
}

type series struct {
	Measure
	times, rates []float64
}

// update is safe for concurrent use.
func (s *session) update(name string, change func(*series)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.series, func(other *series) bool { return other.Name == name })
	if i < 0 {
		i, s.series = len(s.series), append(s.series, &series{Measure: Measure{Name: name}})
	}
	change(s.series[i])
}

func (s *session) add(name string, d time.Duration) {
	s.update(name, func(r *series) { r.times = append(r.times, d.Seconds()*1000) })
}

func (s *session) addRate(name, unit string, rate float64) {
	s.update(name, func(r *series) { r.Unit, r.rates = unit, append(r.rates, rate) })
}

func (s *session) fail(name string, err error) {
	s.update(name, func(r *series) { r.Failures, r.Error = r.Failures+1, err.Error() })
}

func (s *session) count(name string) (n int) {
	s.update(name, func(r *series) { n = len(r.times) })
	return n
}

func (s *session) time(name string, operation func() error) error {
	start := time.Now()
	err := operation()
	if err == nil {
		s.add(name, time.Since(start))
	}
	return err
}

func (s *session) summarise() *Report {
	for _, r := range s.series {
		if r.Samples = len(r.times); r.Samples+r.Failures > 0 {
			r.P50, r.P90, r.P99, r.Rate = Percentile(r.times, 50), Percentile(r.times, 90), Percentile(r.times, 99), Percentile(r.rates, 50)
			s.report.Measures = append(s.report.Measures, r.Measure)
		}
	}
	return &s.report
}

// Percentile is by nearest rank, so it is always one of the values. Of none, it is zero.
func Percentile[T float64 | time.Duration](values []T, p float64) T {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[int(math.Ceil(p*float64(len(values))/100))-1]
}

// Find returns the zero Measure if the run has none of that name.
func (r *Report) Find(name string) Measure {
	if i := slices.IndexFunc(r.Measures, func(m Measure) bool { return m.Name == name }); i >= 0 {
		return r.Measures[i]
	}
	return Measure{}
}

// Judge fails a run in which anything failed, or whose median create with no pool took
// longer than limit, if that is not zero.
func (r *Report) Judge(limit time.Duration) error {
	for _, m := range r.Measures {
		if m.Failures > 0 {
			return fmt.Errorf("%d of %s failed, the last with: %s", m.Failures, m.Name, m.Error)
		}
	}
	switch create := r.Find("create"); {
	case limit == 0:
		return nil
	case create.Samples == 0:
		return fmt.Errorf("no create was measured, so none can be held to %v", limit)
	case create.P50 > limit.Seconds()*1000:
		return fmt.Errorf("the median create took %.1f ms, more than the limit of %v", create.P50, limit)
	}
	return nil
}

// Print writes the report as a table.
func (r *Report) Print(w io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "Kiln %s on %s %s, acceleration %s\nHost: CPU %s", r.Version, r.Platform.VMM, r.Platform.Version, r.Acceleration, r.Platform.CPU)
	if r.HostCPUs > 0 {
		fmt.Fprintf(&text, " × %d, %s", r.HostCPUs, size.Format(r.HostMemoryBytes))
	}
	fmt.Fprintf(&text, "\nSandbox: %s, %d vCPU, %s\n", r.Template, r.Size.CPUs, size.Format(r.Size.MemoryBytes))
	if r.Acceleration != "kvm" {
		text.WriteString("These times are emulated or nested; bare metal is much faster.\n")
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "\nMEASURE\tSAMPLES\tP50 ms\tP90 ms\tP99 ms\n")
	for _, m := range r.Measures {
		if _, phase, ok := strings.Cut(m.Name, "/"); ok {
			m.Name = "  " + phase
		}
		var remarks string
		if m.Unit != "" {
			remarks = fmt.Sprintf("%.2f %s", m.Rate, m.Unit)
		}
		if m.Failures > 0 {
			remarks += fmt.Sprintf(", %d failed", m.Failures)
		}
		fmt.Fprintf(table, "%s\t%d\t%6.1f\t%6.1f\t%6.1f  %s\n", m.Name, m.Samples, m.P50, m.P90, m.P99, remarks)
	}
	_ = table.Flush() // into memory
	if i := r.Idle; i != nil {
		fmt.Fprintf(&text, "\nHost memory for each of %d sandboxes, after %.0f s idle: %.1f MiB\n", i.Sandboxes, i.Seconds, float64(i.BytesEach)/(1<<20))
	}
	if d := r.Density; d != nil {
		fmt.Fprintf(&text, "\nAgents in each GiB of the host, going by %d that wait for 90%% of the time: %.0f, and with no sleep %.0f\n", d.Agents, d.PerGiB, d.PerGiBAwake)
	}
	for _, reason := range r.Skipped {
		fmt.Fprintln(&text, "Skipped", reason)
	}
	_, err := io.WriteString(w, text.String())
	return err
}
