package appliance

import "testing"

// The package's test runs all checks in full, which here would take an hour.
func TestAnApplianceChecksItself(t *testing.T) {
	m := leanA(t)
	report := m.mustKiln(t, "host", "check", "--only", "doctor,conformance,burst,large-guest,health", "--creates", "4", "--memory", "384M")
	t.Log(report)
	contains(t, "the report", report, "pass  doctor", "pass  conformance", "pass  burst", "pass  large-guest", "pass  health")
	out, err := m.kiln(t, "host", "check", "--only", "burst", "--template", "absent")
	if contains(t, "the report", out, "fail  burst", "absent"); err == nil {
		t.Error("a check that failed gave the status 0")
	}
}
