package releases

import (
	"cmp"
	"fmt"
	"os"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/hostinfo"
)

// EarlierFirecrackerVariable names the path of what EarlierFirecracker returns.
const EarlierFirecrackerVariable = "KILN_TEST_EARLIER_FIRECRACKER"

// EarlierFirecracker finds a release whose snapshot format is not that of the pinned one.
func EarlierFirecracker() (hostinfo.Firecracker, error) {
	cached, err := cache.Path("", "firecracker", "v1.15.1", "firecracker")
	if err != nil {
		return hostinfo.Firecracker{}, err
	}
	found, err := hostinfo.FindFirecracker(cmp.Or(os.Getenv(EarlierFirecrackerVariable), cached))
	if err != nil {
		err = fmt.Errorf("needs Firecracker v1.15.1 too, in the cache or at %s: %w", EarlierFirecrackerVariable, err)
	}
	return found, err
}
