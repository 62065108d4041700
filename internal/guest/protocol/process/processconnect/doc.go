// Package processconnect has the generated client and handler of the process calls of E2B's envd.
package processconnect
