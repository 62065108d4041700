package main

import "github.com/spf13/cobra"

func newUsage() *cobra.Command { return &cobra.Command{Use: "usage"} }
