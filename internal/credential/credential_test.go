package credential

import (
	"strings"
	"testing"
)

func TestEveryKindIsKnownByItsForm(t *testing.T) {
	kinds := []Kind{APIKey, PortToken, AgentToken}
	for _, kind := range kinds {
		made := kind.New()
		if made == kind.New() || Any.FindString("Bearer "+made+"\n") != made {
			t.Errorf("%s is not random, or is not found in a text", made)
		}
		for _, other := range kinds {
			if other.Is(made) != (other == kind) {
				t.Errorf("%s is mistaken for %s", made, other)
			}
		}
		for _, near := range []string{"", string(kind), made[:len(made)-1], made + "0", made + "\n", " " + made, strings.ToUpper(made)} {
			if kind.Is(near) {
				t.Errorf("%q passes", near)
			}
		}
	}
}
