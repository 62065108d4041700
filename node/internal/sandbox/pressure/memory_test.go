package pressure

import (
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// guestOf takes the tenant from the first letter of id, and is idle if that ends in z.
func guestOf(id string, private int64) Guest {
	g := Guest{ID: id, VM: id, Tenant: id[:1], Idle: strings.HasSuffix(id, "z")}
	g.Private, g.Resident = private, private
	return g
}

// judge puts the verdicts in force, and names those of one action.
func judge(m *Memory, at time.Duration, room admission.MemoryRoom, guests []Guest, action api.PressureAction) (ids string) {
	for i, v := range m.Judge(time.Unix(1, 0).Add(at), room, guests) {
		if guests[i].Was = v; v.Action == action {
			ids += " " + guests[i].ID
		}
	}
	return strings.TrimSpace(ids)
}

func free(bytes int64) admission.MemoryRoom {
	return admission.MemoryRoom{Total: 64 * gib, Free: bytes, Reserve: 4 * gib}
}

func TestWhoIsPaused(t *testing.T) {
	for name, c := range map[string]struct {
		guests []Guest
		want   string
	}{
		"the idle before the large":       {[]Guest{guestOf("a1", 20*gib), guestOf("a2z", 2*gib), guestOf("a3z", 2*gib)}, "a2z a3z"},
		"then the largest":                {[]Guest{guestOf("a1", 5*gib), guestOf("a2", 20*gib), guestOf("a3z", gib)}, "a2 a3z"},
		"the tenant above its share":      {[]Guest{guestOf("a1", 10*gib), guestOf("b1", 8*gib), guestOf("b2", 7*gib), guestOf("b3", 7*gib)}, "b1"},
		"not the idle of one below it":    {[]Guest{guestOf("a1z", 4*gib), guestOf("b1", 30*gib)}, "b1"},
		"the idle of those that are even": {[]Guest{guestOf("a1z", 4*gib), guestOf("a2", 16*gib), guestOf("b1", 21*gib)}, "a1z"},
	} {
		var m Memory
		for range 2 { // those on their way out count as gone
			if got := judge(&m, 0, free(2*gib), c.guests, api.PressurePaused); got != c.want {
				t.Errorf("%s: paused %q, want %q", name, got, c.want)
			}
		}
		if got := judge(&m, 0, free(10*gib), c.guests, api.PressurePaused); got != "" {
			t.Errorf("%s: with room again, %q are still to be paused", name, got)
		}
	}
}

func TestCachesGoFirstAndGrowersAreHeldLast(t *testing.T) {
	var m Memory
	guests := []Guest{guestOf("a1", 40*gib), guestOf("b1", gib), guestOf("b2", gib), guestOf("b3z", gib)}
	if judge(&m, 0, free(5*gib), guests, "") != "a1 b1 b2 b3z" || !guests[3].Was.Reclaim || guests[0].Was.Reclaim {
		t.Errorf("near the reserve: %+v", guests)
	}
	guests[1].Private += 100 * mib
	for range 2 {
		if got := judge(&m, 0, free(gib), guests, api.PressureHeld); got != "b1" || !guests[0].Was.Halt {
			t.Errorf("at a quarter of the reserve, held %q, and the largest is %+v", got, guests[0].Was)
		}
	}
	if got := judge(&m, 0, free(40*gib), guests[1:], api.PressureHeld); got != "" {
		t.Errorf("with room again, held %q", got)
	}
}

func TestAHostThatKeepsThrashingPausesByWhatIsMapped(t *testing.T) {
	var m Memory
	room, guests := free(50*gib), []Guest{guestOf("a1", gib), guestOf("b1", mib)}
	room.Thrashing, guests[1].Resident = true, 50*gib
	for _, c := range []struct {
		at   time.Duration
		want string
	}{{0, ""}, {settling / 2, ""}, {settling, "b1"}, {3 * settling, "b1"}} {
		if got := judge(&m, c.at, room, guests, api.PressurePaused); got != c.want {
			t.Errorf("after %v, paused %q, want %q", c.at, got, c.want)
		}
	}
	if got := judge(&m, 3*settling+time.Second, room, guests[:1], api.PressurePaused); got != "" {
		t.Errorf("before the last pause has had its effect, paused %q", got)
	}
}
