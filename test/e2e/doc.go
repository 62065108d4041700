// Package e2e tests Kiln from outside: real nodes as processes, real guests, and the
// Go client or the CLI. The same tests run on QEMU, on a host's own Firecracker, and
// on Firecracker in the lab.
//
// Most tests share one node, from shared, whose template "busybox" is always there;
// sandboxes from its create method are deleted when their test ends. A test that
// stops its node, counts what is left on it, or needs settings starts its own with
// startNode, which fails the test if anything is left behind. The CLI runs against
// either through the method kiln.
//
// Deadlines are generous, because the lab is an emulator inside an emulator.
// KILN_TEST_SOAK raises every count of rounds to its full size.
package e2e
