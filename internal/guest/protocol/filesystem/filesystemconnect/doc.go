// Package filesystemconnect has the generated client and handler of the file calls of E2B's envd.
package filesystemconnect
