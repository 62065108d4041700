// Package doctor examines a host, says what each shortcoming costs and how to
// mend it, and installs what is missing.
package doctor
