// Package process has the generated messages of the process calls of E2B's envd.
package process
