package main

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/forward"
)

func newURL() *cobra.Command {
	var (
		request api.IngressRequest
		port    int
	)
	cmd := &cobra.Command{
		Use:   "url ID PORT",
		Short: "Print a link to a sandbox's port",
		Long: `Print a link to an HTTP server in a sandbox. Unless the port is public, the link
holds the sandbox's token, which opens all of its ports. --json gives the two apart.`,
		Example: `  curl "$(kiln url $id 8000)"
  kiln url $id 8000 --rotate`,
		Args: arity(2, 2),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if port, err = parsePort(args[1], 1); err != nil {
				return usageError{err}
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			sandbox, err := c.GetSandbox(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			grant, err := c.Ingress(cmd.Context(), args[0], request)
			if err != nil {
				return err
			}
			grant.URL = grant.PortURL(port)
			link := grant.URL + "/"
			if !sandbox.Ingress.IsPublic(port) {
				link += "?" + api.TokenParameter + "=" + grant.Token
			}
			return printResult(cmd, grant, link)
		}),
	}
	cmd.Flags().BoolVar(&request.Rotate, "rotate", false, "replace the token, so that earlier links stop working")
	addJSONFlag(cmd.Flags())
	return cmd
}

func newPortForward() *cobra.Command {
	var (
		address string
		pairs   [][2]int // local and remote
	)
	cmd := &cobra.Command{
		Use:   "port-forward ID [LOCAL:]PORT...",
		Short: "Carry local TCP connections to a sandbox's ports",
		Long: `Listen on local ports and carry each connection to a port in the sandbox, even one
bound to its loopback, until interrupted. LOCAL is PORT unless given; 0 picks a free
one. Whoever can connect to a local port reaches the sandbox's, with no key.`,
		Example: `  kiln port-forward $id 5432
  kiln port-forward $id 8080:80 0:22`,
		Args: arity(2, many),
		PreRunE: func(_ *cobra.Command, args []string) error {
			for _, arg := range args[1:] {
				local, remote, found := strings.Cut(arg, ":")
				if !found {
					remote = local
				}
				to, err := parsePort(remote, 1)
				if err != nil {
					return usageError{err}
				}
				from, err := parsePort(local, 0)
				if err != nil {
					return usageError{err}
				}
				pairs = append(pairs, [2]int{from, to})
			}
			if address == "" {
				return usagef("--address is empty; write 0.0.0.0 to listen everywhere")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if _, err := c.GetSandbox(cmd.Context(), args[0]); err != nil {
				return err
			}
			var routes []forward.Route
			for _, pair := range pairs {
				listener, err := net.Listen("tcp", net.JoinHostPort(address, strconv.Itoa(pair[0])))
				if err != nil {
					return fmt.Errorf("%w; choose another local port with LOCAL:%d, or a free one with 0:%[2]d", err, pair[1])
				}
				defer listener.Close()
				routes = append(routes, forward.Route{Listener: listener, Port: pair[1]})
			}
			for _, route := range routes {
				if err := printLine(cmd, fmt.Sprintf("%s -> %d", route.Listener.Addr(), route.Port)); err != nil {
					return err
				}
			}
			var reporting sync.Mutex
			return forward.Serve(cmd.Context(), c, args[0], routes, func(err error) {
				reporting.Lock()
				defer reporting.Unlock()
				report(cmd, err)
			})
		}),
	}
	cmd.Flags().StringVar(&address, "address", "127.0.0.1", "listen on this `IP` address")
	return cmd
}

func parsePort(text string, least uint64) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port < least {
		return 0, fmt.Errorf("%q is not a port; give a number from %d to 65535", text, least)
	}
	return int(port), nil
}
