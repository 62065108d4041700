// Package filesystem has the generated messages of the file calls of E2B's envd.
package filesystem
