package api

// SecretBinding lets a sandbox use a secret that it never holds.
type SecretBinding struct {
	Secret string `json:"secret"`
	Env    string `json:"env,omitempty" doc:"The variable that holds the placeholder. The default is the secret's name."`
}
