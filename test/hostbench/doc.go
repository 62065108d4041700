// Package hostbench measures the host's share of each operation, with no emulator: a real node on
// this machine's kernel, whose VMM and guests are a stand-in process that answers at once.
// `make bench-host` runs it.
package hostbench
