package dockerfile

import (
	"cmp"
	"io"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// maxSize bounds each thing that is received, as rootfs bounds what it unpacks to.
func (b *build) maxSize() int64 { return cmp.Or(b.Limits.Size, 128<<30) }

// A boundedWriter fails rather than take more than limit bytes.
type boundedWriter struct {
	w            io.Writer
	limit, taken int64
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	if w.taken += int64(len(p)); w.taken > w.limit {
		return 0, api.Errorf(api.CodeTooLarge, "it is larger than the limit of %s", size.Format(w.limit))
	}
	return w.w.Write(p)
}
