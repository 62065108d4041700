package main

import "github.com/spf13/cobra"

func newTenant() *cobra.Command { return &cobra.Command{Use: "tenant"} }
