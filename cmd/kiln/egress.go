package main

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

// policyFlag makes a policy when the first of its flags is given.
func policyFlag(to **api.EgressPolicy, kind string, set func(*api.EgressPolicy, string) error) parsedFlag {
	return parsedFlag{kind, func(text string) error {
		*to = cmp.Or(*to, &api.EgressPolicy{})
		return set(*to, text)
	}}
}

func addEgressFlags(flags *pflag.FlagSet, to **api.EgressPolicy) {
	flags.Var(policyFlag(to, "open|allowlist|closed", func(p *api.EgressPolicy, text string) error {
		return choice(&p.Mode, api.EgressOpen, api.EgressAllowlist, api.EgressClosed).Set(text)
	}), "egress", "what it may reach; the egress flags together replace its whole policy")
	flags.Var(policyFlag(to, "rules", func(p *api.EgressPolicy, text string) error {
		p.Allow = append(p.Allow, strings.Split(text, ",")...)
		return nil
	}), "allow", "let it reach only these, such as pypi.org,*.github.com:443,8.8.8.0/24")
	flags.Var(policyFlag(to, "rules", func(p *api.EgressPolicy, text string) error {
		p.Deny = append(p.Deny, strings.Split(text, ",")...)
		return nil
	}), "deny", "never let it reach these")
	flags.VarPF(policyFlag(to, "bool", func(p *api.EgressPolicy, text string) (err error) {
		p.Strict, err = strconv.ParseBool(text)
		return err
	}), "strict", "", "end its TLS at the node, to check the Host of each request").NoOptDefVal = "true"
}

func addProxyFlag(flags *pflag.FlagSet, to **api.Proxy) {
	flags.Func("proxy", "send its TCP through the SOCKS5 server at `URL`: socks5://[USER:PASSWORD@]HOST:PORT, socks5+tls://…, or none", func(text string) error {
		if *to = (&api.Proxy{}); text == "none" {
			return nil
		}
		address, err := url.Parse(text)
		if err != nil || address.Scheme != "socks5" && address.Scheme != "socks5+tls" || address.Port() == "" {
			return errors.New("write socks5://[USER:PASSWORD@]HOST:PORT, the same with socks5+tls, or none")
		}
		password, _ := address.User.Password()
		*to = &api.Proxy{Address: address.Host, Username: address.User.Username(), Password: password, TLS: address.Scheme != "socks5"}
		return nil
	})
}

func newEgress() *cobra.Command {
	cmd := newGroup("egress", "See what sandboxes may reach, and what they did", newEgressCheck(), newEgressLog())
	cmd.Long = "Ask an egress policy about a destination, or read the log of its decisions.\nA policy is set by the flags --egress, --allow, --deny and --strict of create, run and update."
	return cmd
}

func newEgressCheck() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [ID] DESTINATION",
		Short: "Ask a policy about a destination, without dialling it",
		Long: "Ask a sandbox's policy, or the default one, about [udp://]HOST[:PORT]. The default port is 443.\n" +
			"The status is 1 if the destination is refused.",
		Example: "  kiln egress check $id pypi.org\n  kiln egress check 10.0.0.5:5432",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 1 {
				args = []string{"", args[0]}
			}
			verdict, err := c.CheckEgress(cmd.Context(), args[0], args[1])
			if err != nil {
				return err
			}
			if verdict.Allowed {
				return printResult(cmd, verdict, "allowed, at "+verdict.Address)
			}
			return cmp.Or(printResult(cmd, verdict, "denied: "+verdict.Reason), error(exitStatus(1)))
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}

func newEgressLog() *cobra.Command {
	var options api.EgressLogOptions
	cmd := &cobra.Command{
		Use:     "log [ID]",
		Short:   "Print the node's egress decisions, oldest first",
		Long:    "Print what the node admitted and refused, for one sandbox or all. An operator sees every tenant.",
		Example: "  kiln egress log $id --denied\n  kiln egress log --host 203.0.113.9 --source-port 41522\n  kiln egress log --since 1h --json >egress.jsonl",
		Args:    arity(0, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 1 {
				options.Sandbox = args[0]
			}
			return printStream(cmd, c.EgressLog(cmd.Context(), options), describeDecision)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Tenant, "tenant", "", "only the tenant `NAME`")
	flags.StringVar(&options.Host, "host", "", "only those for `HOST`, a name or an address")
	flags.Uint16Var(&options.SourcePort, "source-port", 0, "only connections from the node's `PORT`")
	addRangeFlags(flags, &options.Since, &options.Until)
	flags.BoolVar(&options.Denied, "denied", false, "only refusals")
	addJSONLinesFlag(flags)
	return cmd
}

func describeDecision(d api.EgressDecision) []string {
	words := []string{d.Time.Format(time.RFC3339), d.Tenant, d.Sandbox, "denied", d.Protocol, d.Name}
	if d.Allowed {
		words[3] = "allowed"
	}
	if d.Port != 0 {
		words = append(words, net.JoinHostPort(d.Address, strconv.Itoa(int(d.Port))))
	}
	if d.Source != "" {
		words = append(words, "from "+d.Source)
	}
	return append(words, d.Reason, omitted(d.Omitted))
}
