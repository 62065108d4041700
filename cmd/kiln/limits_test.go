package main

import "testing"

func TestIngressAndLimitFlags(t *testing.T) {
	for _, test := range []struct {
		line   string
		status int
		last   string // request
	}{
		{"create t --public 80,8080 --public 22", 0, `POST  {"template":"t","ingress":{"public_ports":[80,8080,22]}}`},
		{"update s --public all", 0, `PATCH /s {"ingress":{"public":true}}`},
		{"update s --public none", 0, `PATCH /s {"ingress":{}}`},
		{"update s --disk-rate 2MiB/s --connections 5", 0, `PATCH /s {"limits":{"connections":5,"disk_bytes_per_second":2097152}}`},
		{"update s --network-rate 1M --disk-ops 50", 0, `PATCH /s {"limits":{"network_bytes_per_second":1048576,"disk_ops_per_second":50}}`},
		{"update s --public 0", 2, ""},
		{"update s --public yes", 2, ""},
		{"update s --disk-ops 0", 2, ""},
		{"update s --connections many", 2, ""},
		{"port-forward s", 2, ""},
		{"port-forward s 0", 2, ""},
		{"port-forward s 1:2:3", 2, ""},
		{"port-forward s 70000:80", 2, ""},
		{"port-forward s 80 --address=", 2, ""},
		{"port-forward gone 0:80", 1, "GET /gone"},
	} {
		node := record(t)
		if status, output := kiln(t.Context(), test.line); status != test.status || node.last() != test.last {
			t.Errorf("kiln %s\nstatus %d, want %d\nsent %s\nwant %s\n%q", test.line, status, test.status, node.last(), test.last, output)
		}
	}
}
