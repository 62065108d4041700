package claim

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// stopwatches time claims, whose own timestamps have only whole seconds.
type stopwatches struct{ began sync.Map }

func (s *stopwatches) start(claim types.NamespacedName) { s.began.LoadOrStore(claim, time.Now()) }

func (s *stopwatches) stop(claim types.NamespacedName) (took time.Duration, timed bool) {
	began, timed := s.began.LoadAndDelete(claim)
	if timed {
		took = time.Since(began.(time.Time))
	}
	return took, timed
}
