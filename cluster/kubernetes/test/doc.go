// Package test tries the controller from outside: installed by its chart on a real API server,
// under the chart's RBAC, with upstream's clients and real guests. No kubelet runs, so the tests
// start the chart's programs themselves, with its arguments.
package test
