// Package appliance tests the host image from outside. It builds images with the
// CLI, and boots them under QEMU's emulator with UEFI firmware and AMD's SVM, so
// that real Firecracker runs inside. `make test-appliance` runs it.
//
// Each test can run alone. Its machines' consoles are kept in the cache, under
// appliance-test/logs. The machines reach nothing but the test's own ports.
//
// KILN_TEST_IMAGES names a folder in which images are kept from run to run. They
// are not built again until it is emptied.
package appliance
