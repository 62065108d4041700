package recovery

import (
	"strings"
	"testing"
)

func TestAnyOneOperatorOpensTheKey(t *testing.T) {
	var identities, recipients []string
	for range MaxRecipients + 1 {
		identity, recipient, err := NewKey()
		if err != nil {
			t.Fatal(err)
		}
		identities, recipients = append(identities, identity), append(recipients, recipient)
	}
	sealed, err := Seal("the key", recipients[1:])
	// The header has 12 KiB for all its keys and tokens.
	if err != nil || len(sealed) > 2048 {
		t.Fatalf("%d bytes, %v", len(sealed), err)
	}
	for _, file := range []string{identities[1], "# made today\r\n\r\n " + identities[0] + " \r\n" + identities[MaxRecipients] + "\r\n"} {
		if key, err := Open(sealed, []byte(file)); key != "the key" || err != nil {
			t.Errorf("got %q, %v", key, err)
		}
	}
	for file, want := range map[string]string{identities[0]: "not among", recipients[1]: "not a secret key", "": "not a secret key"} {
		if _, err := Open(sealed, []byte(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for _, bad := range [][]string{recipients, {identities[0]}, {""}} {
		if err := Check(bad); err == nil || strings.Contains(err.Error(), identities[0]) {
			t.Errorf("got %v", err)
		}
	}
}
