package main

import "github.com/spf13/cobra"

func newKey() *cobra.Command { return &cobra.Command{Use: "key"} }
