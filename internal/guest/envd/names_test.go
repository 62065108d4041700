package envd

import "testing"

func TestANameInABatchIsKeptOrRefused(t *testing.T) {
	const python, js = "e2b-python-sdk/2", "e2b-js-sdk/2"
	for _, c := range []struct{ client, sent, want string }{
		{python, `filename="a/é 100%20.txt"`, "a/é 100%20.txt"},
		{python, `filename="a\\b\\"`, `a\b\`},
		{js, `filename="a\\b\"`, `a\\b\`},
		{"curl", `filename="say \"hi\""`, `say "hi"`},
		{"", `filename*=utf-8''%2522%22`, `%22"`},
		{python, `filename="say %22hi%22"`, ""},
		{python, `filename="a%09b"`, ""},
		{js, `filename="a%0Ab"`, ""},
	} {
		if got, err := partName(`form-data; name="file"; `+c.sent, c.client); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%s from %s is %q (%v), want %q", c.sent, c.client, got, err, c.want)
		}
	}
}
