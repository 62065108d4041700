package kms

import (
	"strings"
	"testing"
)

// The package keyring tries each cloud's calls.
func TestURLs(t *testing.T) {
	for url, saying := range map[string]string{
		"awskms://arn:aws:kms:eu-west-1:111122223333:key/1234":         "",
		" awskms:///arn:aws-us-gov:kms:us-gov-west-1:1:key/1234\n":     "",
		"gcpkms://projects/p/locations/global/keyRings/r/cryptoKeys/k": "",
		"azurekeyvault://v.vault.azure.net/keys/k/":                    "",
		"arn:aws:kms:eu-west-1:111122223333:key/1234":                  "awskms://",
		"awskms://arn:aws:kms:eu-west-1:111122223333:alias/a":          "an alias",
		"awskms://1234": "own ARN",
		"gcpkms://projects/p/locations/l/keyRings/r/cryptoKeys/k/cryptoKeyVersions/1": "no version",
		"azurekeyvault://v.vault.azure.net/keys/k/0123":                               "no version",
		"https://v.vault.azure.net/keys/k":                                            "azurekeyvault://",
	} {
		if _, err := Open(url, nil); (err == nil) != (saying == "") || err != nil && !strings.Contains(err.Error(), saying) {
			t.Errorf("%q: got %v, want %q", url, err, saying)
		}
	}
}
