package bench

import (
	"strings"
	"testing"
	"time"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	var hundred []float64
	for i := range 100 {
		hundred = append(hundred, float64(i*37%100+1))
	}
	for _, c := range []struct {
		values  []float64
		p, want float64
	}{{nil, 50, 0}, {[]float64{7}, 99, 7}, {[]float64{2, 1}, 50, 1}, {[]float64{3, 1, 2}, 50, 2}, {hundred, 50, 50}, {hundred, 90, 90}, {hundred, 99, 99}} {
		if got := Percentile(c.values, c.p); got != c.want {
			t.Errorf("p%v of %d values is %v, want %v", c.p, len(c.values), got, c.want)
		}
	}
}

func TestJudge(t *testing.T) {
	create, pooled := Measure{Name: "create", Samples: 9, P50: 60}, Measure{Name: "create-pool", Samples: 9, P50: 1}
	for _, c := range []struct {
		measures []Measure
		limit    time.Duration
		want     string
	}{
		{[]Measure{create}, 0, ""},
		{[]Measure{create}, 60 * time.Millisecond, ""},
		{[]Measure{pooled, create}, 59 * time.Millisecond, "took 60.0 ms"},
		{[]Measure{pooled}, time.Hour, "no create was measured"},
		{[]Measure{create, {Name: "burst-50", Failures: 1, Error: "no room"}}, 0, "1 of burst-50 failed, the last with: no room"},
	} {
		err := (&Report{Measures: c.measures}).Judge(c.limit)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v under %v: got %v, want %q", c.measures, c.limit, err, c.want)
		}
	}
}
